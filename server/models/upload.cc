#include "server/models/upload.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "proto/digest.h"
#include "server/log.h"

namespace quern {
namespace {

// Spares the transfer where the stated digests already show that Install would refuse the model.
absl::Status CheckNameIsFree(const ModelPlan& plan, const ModelStore& store) {
  const absl::StatusOr<ModelHandle> resident = store.Find(plan.name);
  if (!resident.ok() || std::ranges::count(plan.weights, 0U, &WeightPlan::digest) > 0) return absl::OkStatus();
  ModelDigest digest(plan.architecture);
  for (const WeightPlan& weight : plan.weights) digest.AddWeight(weight.name, weight.digest);
  return CheckSameContent(**resident, digest.Finish());
}

void ShareResidentWeights(ModelPlan& plan, const ModelStore& store) {
  const std::vector<ModelHandle> models = store.List();
  absl::flat_hash_map<uint64_t, const NamedWeight*> by_digest;
  for (const ModelHandle& model : models) {
    for (const NamedWeight& weight : model->weights()) by_digest.emplace(weight.digest, &weight);
  }
  for (WeightPlan& weight : plan.weights) {
    const auto found = by_digest.find(weight.digest);
    if (found == by_digest.end()) continue;
    const NamedWeight& twin = *found->second;
    if (twin.shape == weight.shape && twin.spec().type == weight.spec.type) weight.resident = twin.weight;
  }
}

}  // namespace

absl::StatusOr<Upload> Upload::Begin(ModelPlan plan, bool replace, Engine& engine, ModelStore& store,
                                     uint32_t threads) {
  if (!replace && !plan.name.empty()) {
    ABSL_RETURN_IF_ERROR(CheckNameIsFree(plan, store));
  }
  ShareResidentWeights(plan, store);
  Upload upload(store, replace);
  for (uint32_t i = 0; i < plan.weights.size(); ++i) {
    if (plan.weights[i].resident == nullptr) upload.needed_.push_back(i);
  }
  ABSL_ASSIGN_OR_RETURN(upload.builder_, ModelBuilder::Begin(engine, std::move(plan), threads));
  return upload;
}

absl::Status Upload::Append(uint32_t weight, const absl::Cord& bytes) {
  if (bytes.empty()) return absl::OkStatus();
  if (weights_done_ == needed_.size()) {
    return absl::InvalidArgumentError("chunk.data came after the last byte of the last needed weight");
  }
  if (weight != needed_[weights_done_]) {
    return absl::InvalidArgumentError(absl::StrCat("chunk.weight is ", weight, "; expected ", needed_[weights_done_],
                                                   ", whose bytes are not complete"));
  }
  const std::span<const WeightPiece> pieces = builder_->pieces(weight);
  partial_.Append(bytes);
  for (; pieces_done_ < pieces.size() && partial_.size() >= pieces[pieces_done_].bytes; ++pieces_done_) {
    absl::Cord piece = partial_.Subcord(0, pieces[pieces_done_].bytes);
    partial_.RemovePrefix(piece.size());
    ABSL_RETURN_IF_ERROR(builder_->Write(weight, pieces_done_, [piece = std::move(piece)](std::span<std::byte> buffer) {
      std::ignore = absl::CopyCordToSpan(piece, {reinterpret_cast<char*>(buffer.data()), buffer.size()});
      return absl::OkStatus();
    }));
  }
  if (pieces_done_ < pieces.size()) return absl::OkStatus();
  if (!partial_.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("chunk.data runs ", partial_.size(),
                                                   " bytes past the end of weight ", Quoted(builder_->name(weight))));
  }
  pieces_done_ = 0;
  ++weights_done_;
  return absl::OkStatus();
}

absl::StatusOr<ModelHandle> Upload::Finish() {
  if (weights_done_ < needed_.size()) {
    const uint32_t weight = needed_[weights_done_];
    const std::span<const WeightPiece> pieces = builder_->pieces(weight);
    return absl::InvalidArgumentError(absl::StrCat("chunk.data of weight ", Quoted(builder_->name(weight)), " has ",
                                                   pieces[pieces_done_].offset + partial_.size(), " bytes; expected ",
                                                   pieces.back().offset + pieces.back().bytes));
  }
  ABSL_ASSIGN_OR_RETURN(ModelHandle model, builder_->Finish());
  ABSL_ASSIGN_OR_RETURN(model, store_->Install(std::move(model), replace_));
  Log("received ", Quoted(model->name()), ": ", model->weights().size(), " weights, ", needed_.size(), " of them sent");
  return model;
}

}  // namespace quern
