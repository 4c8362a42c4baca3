// A loaded model. It never changes, so any thread may read one that it holds.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kernels/engine/engine.h"

namespace quern {

struct NamedWeight {
  std::string name;
  std::vector<uint64_t> shape;  // [M, K], [E, M, K] or [A3, A2, M, K].
  uint64_t digest = 0;
  std::shared_ptr<const Weight> weight;

  const WeightSpec& spec() const { return weight->spec(); }
};

// They belong to a model. Nothing has checked that their shapes fit together.
struct FfnWeights {
  const NamedWeight* gate = nullptr;  // Null where `up` is merged.
  const NamedWeight* up = nullptr;
  const NamedWeight* down = nullptr;
};

class Model {
 public:
  // The weights' names are distinct.
  Model(std::string name, std::string architecture, std::vector<NamedWeight> weights);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const std::string& name() const { return name_; }
  const std::string& architecture() const { return architecture_; }
  uint64_t digest() const { return digest_; }
  // Sorted by name.
  const std::vector<NamedWeight>& weights() const { return weights_; }
  // No value for an architecture whose activation Quern does not know.
  std::optional<Activation> activation() const { return activation_; }

  // Null if there is none.
  const NamedWeight* Find(std::string_view name) const;

  // A layer's experts or its dense FFN, by llama.cpp's names. NOT_FOUND names the missing weight.
  absl::StatusOr<FfnWeights> FindFfn(std::string_view layer, bool experts) const;

 private:
  std::string name_;
  std::string architecture_;
  std::vector<NamedWeight> weights_;
  absl::flat_hash_map<std::string_view, const NamedWeight*> by_name_;
  std::optional<Activation> activation_;
  uint64_t digest_;
};

}  // namespace quern
