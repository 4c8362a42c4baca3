#include "server/models/model_store.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "proto/digest.h"

namespace quern {

absl::StatusOr<ModelHandle> ModelStore::Find(std::string_view name) const {
  const absl::ReaderMutexLock lock(mutex_);
  if (name.empty() && models_.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("model.name is empty; expected a name, since ", models_.size(), " models are loaded"));
  }
  const auto found = name.empty() ? models_.begin() : models_.find(name);
  if (found == models_.end()) return NotFound(name);
  return found->second;
}

std::vector<ModelHandle> ModelStore::List() const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<ModelHandle> models;
  models.reserve(models_.size());
  for (const auto& [name, model] : models_) models.push_back(model);
  return models;
}

absl::StatusOr<ModelHandle> ModelStore::Install(ModelHandle model, bool replace) {
  ModelHandle replaced;  // Freeing GPU memory is slow, so it happens after the lock is released.
  const absl::MutexLock lock(mutex_);
  ModelHandle& resident = models_[model->name()];
  if (resident != nullptr && !replace) {
    ABSL_RETURN_IF_ERROR(CheckSameContent(*resident, model->digest()));
  }
  if (resident == nullptr || resident->digest() != model->digest())
    replaced = std::exchange(resident, std::move(model));
  return resident;
}

absl::Status ModelStore::Unload(std::string_view name) {
  ModelHandle unloaded;
  const absl::MutexLock lock(mutex_);
  const auto found = models_.find(name);
  if (found == models_.end()) return NotFound(name);
  unloaded = std::move(found->second);
  models_.erase(found);
  return absl::OkStatus();
}

absl::Status ModelStore::NotFound(std::string_view name) const {
  constexpr size_t kNamesShown = 5;
  std::string loaded;
  size_t shown = 0;
  for (const auto& [other, model] : models_) {
    absl::StrAppend(&loaded, shown == 0 ? "" : ", ", shown == kNamesShown ? "..." : Quoted(other));
    if (shown++ == kNamesShown) break;
  }
  return absl::NotFoundError(
      absl::StrCat("no model is named ", Quoted(name), "; the server holds ", loaded.empty() ? "none" : loaded));
}

absl::Status CheckSameContent(const Model& resident, uint64_t digest) {
  if (resident.digest() == digest) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat("model ", Quoted(resident.name()), " is loaded with digest ",
                                               DigestText(resident.digest()), " and this one has ", DigestText(digest),
                                               "; ask for replacement or choose another name"));
}

}  // namespace quern
