// An expert FFN on ggml's RPC server, in the graph that llama.cpp builds for it.
#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "client/load/report.h"
#include "client/load/workload.h"

namespace quern::bench {

class RpcFfn {
 public:
  // Uploads the workload's weights. ggml's scheduler demands a CPU back end, though it gets no work.
  static absl::StatusOr<RpcFfn> Create(ggml_backend_t remote, ggml_backend_t cpu, const load::Workload& workload);

  // Times calls from this process's memory to this process's memory, and checks the last one's result.
  absl::StatusOr<load::Measurement> Measure(uint32_t tokens, double warmup_seconds, double seconds) const;

 private:
  ggml_backend_t remote_ = nullptr;
  ggml_backend_t cpu_ = nullptr;
  const load::Workload* workload_ = nullptr;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
  ggml_tensor* gate_ = nullptr;
  ggml_tensor* up_ = nullptr;
  ggml_tensor* down_ = nullptr;
};

}  // namespace quern::bench
