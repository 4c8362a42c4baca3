#include "proto/tuning.h"

#include <grpc/impl/channel_arg_names.h>
#include <malloc.h>
#include <sched.h>

#include <array>
#include <cstdlib>

namespace quern {

uint32_t UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

std::span<const ChannelArgument> TransportArguments() {
  static constexpr auto kArguments = std::to_array<ChannelArgument>({
      // Fixed, large windows and frames: probing starts small, and its pings cost every small call a write.
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
      {GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, 4 << 20},
      // Channelz counts every message under a lock, and nothing reads it.
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
  });
  return kArguments;
}

void KeepGrpcOnPollingThreads() {
  setenv("GRPC_EXPERIMENTS",  // NOLINT(concurrency-mt-unsafe): no thread has started.
         "-event_engine_client,-event_engine_listener,-event_engine_callback_cq,-event_engine_for_all_other_endpoints",
         /*replace=*/0);
}

void KeepFreedPages() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The largest that glibc takes.
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_TOP_PAD, 16 << 20);
}

}  // namespace quern
