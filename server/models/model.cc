#include "server/models/model.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/formats/gguf.h"
#include "proto/digest.h"

namespace quern {
namespace {

// Only architectures whose FFNs are exactly Quern's formula. Guessing for another would give wrong results silently.
std::optional<Activation> ActivationOf(std::string_view architecture) {
  constexpr auto kSwiglu = std::to_array<std::string_view>(
      {"llama",   "qwen2",      "qwen2moe", "qwen2vl",   "qwen3",      "qwen3moe", "qwen3next",
       "qwen3vl", "qwen3vlmoe", "deepseek", "deepseek2", "glm4",       "glm4moe",  "olmo2",
       "olmoe",   "phi3",       "phimoe",   "granite",   "granitemoe", "dbrx"});
  constexpr auto kGeglu = std::to_array<std::string_view>({"gemma", "gemma2", "gemma3", "grok"});
  if (std::ranges::count(kSwiglu, architecture) > 0) return Activation::kSwiglu;
  if (std::ranges::count(kGeglu, architecture) > 0) return Activation::kGeglu;
  if (architecture == "gpt-oss") return Activation::kSwigluOai;
  if (architecture == "smallthinker") return Activation::kReglu;
  return std::nullopt;
}

}  // namespace

Model::Model(std::string name, std::string architecture, std::vector<NamedWeight> weights)
    : name_(std::move(name)),
      architecture_(std::move(architecture)),
      weights_(std::move(weights)),
      activation_(ActivationOf(architecture_)) {
  std::ranges::sort(weights_, {}, &NamedWeight::name);
  ModelDigest digest(architecture_);
  for (const NamedWeight& weight : weights_) {
    by_name_.emplace(weight.name, &weight);
    digest.AddWeight(weight.name, weight.digest);
  }
  digest_ = digest.Finish();
}

const NamedWeight* Model::Find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

absl::StatusOr<FfnWeights> Model::FindFfn(std::string_view layer, bool experts) const {
  const auto name_of = [&](std::string_view role) {
    return absl::StrCat(layer, ".ffn_", role, experts ? "_exps" : "", ".weight");
  };
  const auto missing = [&](std::string_view role) {
    return absl::NotFoundError(absl::StrCat("layer is ", Quoted(layer), ", but model ", Quoted(name_),
                                            " has no weight ", Quoted(name_of(role)), ", which a request ",
                                            experts ? "with" : "without", " ids needs"));
  };
  FfnWeights ffn{.gate = Find(name_of("gate")), .up = Find(name_of("up")), .down = Find(name_of("down"))};
  if (ffn.up == nullptr) ffn = {.up = Find(name_of("gate_up")), .down = ffn.down};
  if (ffn.up == nullptr) return missing("up");
  if (ffn.down == nullptr) return missing("down");
  // Dense models keep a merged weight under the name of up, where only its height shows it.
  if (ffn.gate == nullptr && ffn.up->spec().rows == ffn.down->spec().columns) return missing("gate");
  return ffn;
}

}  // namespace quern
