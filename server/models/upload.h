// Receives a model whose bytes arrive in order, cut anywhere.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/engine/engine.h"
#include "server/models/model_builder.h"
#include "server/models/model_store.h"

namespace quern {

// Belongs to one thread, and is unusable after an error. Nothing is visible in the store before Finish.
class Upload {
 public:
  static absl::StatusOr<Upload> Begin(ModelPlan plan, bool replace, Engine& engine, ModelStore& store,
                                      uint32_t threads);

  // The plan's weights that are not resident already, in the order in which Append takes them.
  const std::vector<uint32_t>& needed() const { return needed_; }

  absl::Status Append(uint32_t weight, const absl::Cord& bytes);

  absl::StatusOr<ModelHandle> Finish();

 private:
  Upload(ModelStore& store, bool replace) : store_(&store), replace_(replace) {}

  ModelStore* store_;
  bool replace_;
  std::unique_ptr<ModelBuilder> builder_;
  std::vector<uint32_t> needed_;
  size_t weights_done_ = 0;
  size_t pieces_done_ = 0;  // Of the current weight.
  absl::Cord partial_;      // The start of its next piece.
};

}  // namespace quern
