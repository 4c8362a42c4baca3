// Everything that an operator can set. flags.cc describes each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/engine/engine.h"
#include "proto/tuning.h"

namespace quern {

struct Limits {
  uint64_t max_request_bytes = uint64_t{1} << 30;
  uint64_t max_reply_bytes = uint64_t{1} << 30;
  uint64_t max_queued_bytes = uint64_t{4} << 30;
  uint64_t max_shm_bytes = uint64_t{4} << 30;
  uint32_t max_loads = 8;
};

struct ServerOptions {
  std::vector<std::string> models;
  std::string tensors;
  std::string model_dir;

  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";
  std::string shm_socket;
  bool insecure = false;

  EngineOptions engine;
  Limits limits;
  uint32_t grace_seconds = 20;

  uint32_t load_threads = std::min(UsableCores(), 32U);
  uint32_t network_threads = std::clamp(NetworkCores(), 2U, 8U);
  // The defaults of these two depend on the device.
  std::optional<uint32_t> poll_us;
  std::optional<uint32_t> slice_us;

  bool list_devices = false;
  bool dry_run = false;
};

}  // namespace quern
