// Loading models from GGUF files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/engine/engine.h"
#include "kernels/formats/gguf.h"
#include "kernels/formats/gguf_weights.h"
#include "server/models/model_builder.h"
#include "server/models/model_store.h"

namespace quern {

// An open file with a valid plan. No weight has been read yet.
struct ModelFile {
  GgufModel gguf;
  ModelPlan plan;
  std::vector<const GgufTensor*> tensors;  // Of each weight of the plan.
  size_t skipped_tensors = 0;

  uint64_t FileBytes() const;
  uint64_t ResidentBytes() const;
};

// Passes the names in which the RE2 pattern is found. An empty pattern passes all.
absl::StatusOr<NameFilter> MakeTensorFilter(const std::string& pattern);

// The command line's files. A model that is named twice, or by several of its parts, is opened once.
absl::StatusOr<std::vector<ModelFile>> OpenModelFiles(const std::vector<std::string>& paths, const NameFilter& filter);

// A client's choice of `file`, as LoadModelRequest describes it. Neither it nor any other part of the model may lead
// out of `folder`, by symbolic links or otherwise. An empty `name` means the file's stem.
absl::StatusOr<ModelFile> OpenModelFileUnder(const std::filesystem::path& folder, const std::string& file,
                                             const std::string& name, const NameFilter& filter);

// Loads and installs the model, logging its progress. It gives up when `cancelled` returns true.
absl::StatusOr<ModelHandle> LoadModelFile(const ModelFile& file, bool replace, Engine& engine, ModelStore& store,
                                          uint32_t threads, absl::FunctionRef<bool()> cancelled);

}  // namespace quern
