#include "server/models/model_file.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/formats/gguf_part.h"
#include "proto/digest.h"
#include "re2/re2.h"
#include "server/clock.h"
#include "server/log.h"

namespace quern {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kProgressInterval = absl::Seconds(2);

absl::StatusOr<ModelFile> OpenModelFile(const fs::path& path, const std::string& name, const NameFilter& filter,
                                        const GgufModel::PathCheck& check) {
  ModelFile file;
  ABSL_ASSIGN_OR_RETURN(file.gguf, GgufModel::Open(path, check));
  ABSL_ASSIGN_OR_RETURN(GgufWeights selected, SelectWeights(file.gguf, filter));
  file.skipped_tensors = selected.skipped_tensors;
  file.plan = {.name = name.empty() ? file.gguf.name() : name, .architecture = file.gguf.architecture()};
  for (GgufWeight& weight : selected.weights) {
    file.plan.weights.push_back({weight.tensor->name, std::move(weight.shape), std::move(weight.spec)});
    file.tensors.push_back(weight.tensor);
  }
  ABSL_RETURN_IF_ERROR(InFile(path, ValidatePlan(file.plan)));
  return file;
}

// `stem` itself, or with ".gguf", or the first part of a split model.
fs::path CompleteName(const fs::path& stem) {
  std::error_code ignored;
  if (fs::is_regular_file(stem, ignored) || stem.extension() == ".gguf") return stem;
  fs::path whole = stem.native() + ".gguf";
  if (fs::exists(whole, ignored)) return whole;
  const std::string first_part = stem.filename().native() + "-00001-of-";
  for (const fs::directory_entry& entry : fs::directory_iterator(stem.parent_path(), ignored)) {
    if (entry.path().filename().native().starts_with(first_part) && entry.path().extension() == ".gguf") return entry;
  }
  return whole;
}

absl::Status Cancelled() { return absl::CancelledError("the load was cancelled"); }

// Needs no GPU memory, which may have no room for a second copy of the model.
absl::StatusOr<uint64_t> DigestOf(const ModelFile& file, absl::FunctionRef<bool()> cancelled) {
  ModelDigest model(file.plan.architecture);
  std::vector<std::byte> rows;
  for (size_t i = 0; i < file.tensors.size(); ++i) {
    const WeightPlan& weight = file.plan.weights[i];
    const uint64_t step = weight.spec.RowBytes() * ((1 << 20) / weight.spec.RowBytes() + 1);
    WeightDigest digest(weight.spec, weight.shape);
    for (uint64_t offset = 0; offset < weight.spec.FileBytes(); offset += step) {
      if (cancelled()) return Cancelled();
      rows.resize(std::min(step, weight.spec.FileBytes() - offset));
      ABSL_RETURN_IF_ERROR(file.gguf.Read(*file.tensors[i], offset, rows));
      digest.AddRows(offset, rows);
    }
    model.AddWeight(weight.name, digest.Finish());
  }
  return model.Finish();
}

absl::StatusOr<ModelHandle> Build(const ModelFile& file, Engine& engine, uint32_t threads,
                                  absl::FunctionRef<bool()> cancelled) {
  absl::StatusOr<std::unique_ptr<ModelBuilder>> begun = ModelBuilder::Begin(engine, file.plan, threads);
  if (absl::IsResourceExhausted(begun.status())) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("model %s needs %.2f GB of GPU memory, and %.2f GB are free: %s", Quoted(file.plan.name),
                        file.ResidentBytes() / 1e9, engine.memory().free_bytes / 1e9, begun.status().message()));
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<ModelBuilder> builder, std::move(begun));
  absl::Time next_report = Now() + kProgressInterval;
  uint64_t bytes = 0;
  for (size_t weight = 0; weight < file.tensors.size(); ++weight) {
    for (size_t index = 0; index < builder->pieces(weight).size(); ++index) {
      if (cancelled()) return Cancelled();
      const WeightPiece piece = builder->pieces(weight)[index];
      ABSL_RETURN_IF_ERROR(builder->Write(weight, index, [&file, weight, piece](std::span<std::byte> buffer) {
        return file.gguf.Read(*file.tensors[weight], piece.offset, buffer);
      }));
      bytes += piece.bytes;
      if (Now() < next_report) continue;
      next_report = Now() + kProgressInterval;
      Log(absl::StrFormat("loading %s: %.1f of %.1f GB", Quoted(file.plan.name), bytes / 1e9, file.FileBytes() / 1e9));
    }
  }
  return builder->Finish();
}

}  // namespace

uint64_t ModelFile::FileBytes() const {
  uint64_t bytes = 0;
  for (const WeightPlan& weight : plan.weights) bytes += weight.spec.FileBytes();
  return bytes;
}

uint64_t ModelFile::ResidentBytes() const {
  uint64_t bytes = 0;
  for (const WeightPlan& weight : plan.weights) bytes += quern::ResidentBytes(weight.spec);
  return bytes;
}

absl::StatusOr<NameFilter> MakeTensorFilter(const std::string& pattern) {
  auto regex = std::make_shared<const RE2>(pattern, RE2::Quiet);
  if (!regex->ok()) {
    return absl::InvalidArgumentError(absl::StrCat("--tensors is not a regular expression: ", regex->error()));
  }
  return [regex](std::string_view name) { return RE2::PartialMatch(name, *regex); };
}

absl::StatusOr<std::vector<ModelFile>> OpenModelFiles(const std::vector<std::string>& paths, const NameFilter& filter) {
  std::vector<ModelFile> files;
  std::set<fs::path> first_parts;
  for (const std::string& path : paths) {
    ABSL_ASSIGN_OR_RETURN(ModelFile file, OpenModelFile(path, /*name=*/"", filter, /*check=*/{}));
    const bool repeated = !file.tensors.empty() && !first_parts.insert(file.gguf.PathOf(*file.tensors[0])).second;
    if (!repeated) files.push_back(std::move(file));
  }
  return files;
}

absl::StatusOr<ModelFile> OpenModelFileUnder(const fs::path& folder, const std::string& file, const std::string& name,
                                             const NameFilter& filter) {
  absl::Status outside = absl::InvalidArgumentError(
      absl::StrCat("file is ", Quoted(file), "; expected a path that stays under --model-dir"));
  const auto check = [&](const fs::path& path) {
    std::error_code error;
    const fs::path relative = fs::relative(path, folder, error);  // This resolves symbolic links.
    return error || relative.empty() || *relative.begin() == ".." ? outside : absl::OkStatus();
  };
  if (file.empty() || file.find('\0') != std::string::npos) return outside;
  // Checked before the name is completed too, so that the answer says nothing of what lies outside.
  ABSL_RETURN_IF_ERROR(check(folder / file));
  return OpenModelFile(CompleteName(folder / file), name, filter, check);
}

absl::StatusOr<ModelHandle> LoadModelFile(const ModelFile& file, bool replace, Engine& engine, ModelStore& store,
                                          uint32_t threads, absl::FunctionRef<bool()> cancelled) {
  if (absl::StatusOr<ModelHandle> resident = store.Find(file.plan.name); resident.ok() && !replace) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(file, cancelled));
    ABSL_RETURN_IF_ERROR(CheckSameContent(**resident, digest));
    return resident;
  }
  const absl::Time start = Now();
  ABSL_ASSIGN_OR_RETURN(ModelHandle model, Build(file, engine, threads, cancelled));
  ABSL_ASSIGN_OR_RETURN(model, store.Install(std::move(model), replace));
  const double seconds = absl::ToDoubleSeconds(Now() - start);
  Log(absl::StrFormat("loaded %s: %d weights, %d other tensors skipped, %.3f GB in %.2f s (%.2f GB/s)",
                      Quoted(model->name()), model->weights().size(), file.skipped_tensors, file.FileBytes() / 1e9,
                      seconds, file.FileBytes() / 1e9 / seconds));
  return model;
}

}  // namespace quern
