// The models that requests can name. Thread-safe; each change is atomic. A model that is replaced or unloaded keeps
// its GPU memory until the last request that holds its weights has finished.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/models/model.h"

namespace quern {

using ModelHandle = std::shared_ptr<const Model>;

class ModelStore {
 public:
  // An empty name means the only model.
  absl::StatusOr<ModelHandle> Find(std::string_view name) const;

  // Sorted by name.
  std::vector<ModelHandle> List() const;

  // Returns the resident model, which is the earlier one if that has the same name and digest.
  absl::StatusOr<ModelHandle> Install(ModelHandle model, bool replace);

  absl::Status Unload(std::string_view name);

 private:
  absl::Status NotFound(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  std::map<std::string, ModelHandle, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

// ALREADY_EXISTS unless `resident` has this digest.
absl::Status CheckSameContent(const Model& resident, uint64_t digest);

}  // namespace quern
