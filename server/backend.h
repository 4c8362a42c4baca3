// The parts of the server that the transports work with. All outlive the transports.
#pragma once

#include "absl/time/time.h"
#include "kernels/engine/engine.h"
#include "kernels/formats/gguf_weights.h"
#include "server/metrics.h"
#include "server/models/model_store.h"
#include "server/options.h"
#include "server/requests/frontend.h"

namespace quern {

struct Backend {
  const ServerOptions& options;
  absl::Duration poll;  // How long after its last work a thread polls before it sleeps.
  const NameFilter& tensor_filter;
  Engine& engine;
  ModelStore& store;
  Frontend& frontend;
  Metrics& metrics;
};

}  // namespace quern
