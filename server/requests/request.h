// A compute request, whichever way it came.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "kernels/formats/element.h"
#include "kernels/formats/operation.h"

namespace quern {

enum class RequestKind : uint8_t { kMulMat, kMulMatId, kExpertFfn };
enum class Transport : uint8_t { kUnary, kStream, kSharedMemory };

struct PinnedName {
  std::string_view name;
  uint64_t digest = 0;  // 0 for any.
};

// A view of a message that only the server can change. Its fields are the API's, and none has been checked.
struct Request {
  struct Ids {
    std::span<const uint64_t> shape;
    std::span<const int32_t> values;
  };
  struct Weights {
    std::optional<PinnedName> gate;
    PinnedName up;
    PinnedName down;
  };

  RequestKind kind = RequestKind::kMulMat;
  PinnedName model;
  PinnedName weight;  // Not for ExpertFfn.

  ElementType x_type = ElementType::kF32;
  std::span<const uint64_t> x_shape;
  uint64_t x_bytes = 0;
  std::optional<Ids> ids;

  Precision precision = Precision::kDefault;
  bool reproducible = false;
  ElementType result_type = ElementType::kF32;

  // ExpertFfn only.
  std::string_view layer;
  std::optional<Weights> weights;
  std::span<const float> router_weights;
  std::optional<Activation> activation;
  bool omit_biases = false;
};

}  // namespace quern
