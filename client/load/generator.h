// Drives a server with a workload, and times each call from the caller's memory to the caller's memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "client/client.h"
#include "client/load/report.h"
#include "client/load/workload.h"

namespace quern::load {

struct LoadOptions {
  uint32_t tokens = 1;
  // Each has one call in flight. A single one makes blocking calls, and several share the client's threads.
  uint32_t clients = 1;
  // Unless 0, calls are due at this many a second. One that finds every client busy is timed from when it was due.
  double rate = 0;
  double warmup_seconds = 1;
  double seconds = 2;
};

// A measurement whose results are still to be checked.
struct Trial {
  Measurement measurement;
  std::vector<Answer> answers;  // Each client's last.
};

// Both the warm-up and the timed part make at least one call, and end early once `stop` is set.
Trial Drive(client::Client& client, const Workload& workload, const LoadOptions& options,
            const std::atomic<bool>& stop);

}  // namespace quern::load
