#include "server/models/model_builder.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "utf8_validity.h"

namespace quern {
namespace {

constexpr size_t kMaxModelNameBytes = 255;

absl::Status OfWeight(std::string_view name, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("weight ", Quoted(name), ": ", status.message())};
}

absl::Status CheckText(std::string_view what, std::string_view text, size_t min_bytes, size_t max_bytes) {
  if (text.size() >= min_bytes && text.size() <= max_bytes && utf8_range::IsStructurallyValid(text) &&
      std::ranges::none_of(text, absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(what, " is \"", absl::CHexEscape(text.substr(0, 100)), "\"; expected ",
                                                 min_bytes, " to ", max_bytes,
                                                 " bytes of UTF-8 without control characters"));
}

}  // namespace

absl::Status ValidatePlan(const ModelPlan& plan) {
  ABSL_RETURN_IF_ERROR(CheckText("the model's name", plan.name, 1, kMaxModelNameBytes));
  ABSL_RETURN_IF_ERROR(CheckText("the architecture", plan.architecture, 0, kMaxGgufNameBytes));
  absl::flat_hash_set<std::string_view> names;
  for (const WeightPlan& weight : plan.weights) {
    ABSL_RETURN_IF_ERROR(CheckText("a weight's name", weight.name, 1, kMaxGgufNameBytes));
    if (!names.insert(weight.name).second) return OfWeight(weight.name, absl::InvalidArgumentError("it appears twice"));
    ABSL_RETURN_IF_ERROR(OfWeight(weight.name, ValidateWeightSpec(weight.spec)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ModelBuilder>> ModelBuilder::Begin(Engine& engine, ModelPlan plan, uint32_t threads) {
  ABSL_RETURN_IF_ERROR(ValidatePlan(plan));
  std::unique_ptr<ModelBuilder> builder(new ModelBuilder);
  builder->name_ = std::move(plan.name);
  builder->architecture_ = std::move(plan.architecture);
  size_t pieces = 0;
  for (WeightPlan& weight : plan.weights) {
    Pending& pending = builder->weights_.emplace_back();
    pending.result = {weight.name, weight.shape, weight.digest, weight.resident};
    if (weight.resident != nullptr) continue;
    pending.digest.emplace(weight.spec, weight.shape);
    absl::StatusOr<std::unique_ptr<WeightLoader>> loader = engine.BeginWeight(std::move(weight.spec));
    ABSL_RETURN_IF_ERROR(OfWeight(weight.name, loader.status()));
    pending.loader = *std::move(loader);
    pending.pieces.assign(pending.loader->pieces().begin(), pending.loader->pieces().end());
    pending.pieces_left = pending.pieces.size();
    pieces += pending.pieces.size();
  }
  while (builder->workers_.size() < std::min<size_t>(threads, pieces)) {
    builder->workers_.emplace_back(&ModelBuilder::Work, builder.get());
  }
  return builder;
}

ModelBuilder::~ModelBuilder() { JoinWorkers(); }

absl::Status ModelBuilder::Write(size_t weight, size_t piece, Source source) {
  const auto has_room = [this] { return tasks_.size() < 2 * workers_.size(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_room));
  if (status_.ok()) tasks_.push_back({&weights_[weight], piece, std::move(source)});
  return status_;
}

absl::StatusOr<ModelHandle> ModelBuilder::Finish() {
  JoinWorkers();
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(status_);
  std::vector<NamedWeight> weights;
  weights.reserve(weights_.size());
  for (Pending& pending : weights_) weights.push_back(std::move(pending.result));
  return std::make_shared<const Model>(name_, architecture_, std::move(weights));
}

void ModelBuilder::Work() {
  std::vector<std::byte> buffer;
  const auto has_news = [this] { return closed_ || !tasks_.empty(); };
  while (true) {
    Task task;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    const absl::Status status = OfWeight(task.weight->result.name, Run(task, buffer));
    if (status.ok()) continue;
    const absl::MutexLock lock(mutex_);
    status_.Update(status);
    tasks_.clear();
  }
}

absl::Status ModelBuilder::Run(Task& task, std::vector<std::byte>& buffer) {
  Pending& pending = *task.weight;
  const WeightPiece& piece = pending.pieces[task.piece];
  buffer.resize(piece.bytes);
  ABSL_RETURN_IF_ERROR(task.source(buffer));
  pending.digest->AddRows(piece.offset, buffer);
  ABSL_RETURN_IF_ERROR(pending.loader->Write(task.piece, buffer));
  if (--pending.pieces_left > 0) return absl::OkStatus();

  const uint64_t stated = std::exchange(pending.result.digest, pending.digest->Finish());
  if (stated != 0 && stated != pending.result.digest) {
    return absl::DataLossError(
        absl::StrCat("its bytes have digest ", DigestText(pending.result.digest), "; expected ", DigestText(stated)));
  }
  // Finishing here lets pipelines compile while other workers load further weights.
  ABSL_ASSIGN_OR_RETURN(pending.result.weight, pending.loader->Finish());
  pending.loader.reset();
  return absl::OkStatus();
}

void ModelBuilder::JoinWorkers() {
  {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
}

}  // namespace quern
