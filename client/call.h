// What a client asks of a server. Shapes are row-major, as in NumPy; proto/quern/v1/compute.proto has the formulas.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "kernels/formats/element.h"
#include "kernels/formats/operation.h"

namespace quern::client {

using Shape = absl::InlinedVector<uint64_t, 4>;

struct Input {
  std::span<const std::byte> bytes;
  Shape shape;
  ElementType type = ElementType::kF32;
};

// Exactly as large as the result; Client::ResultShape tells how large that is. A failed call may have written part.
struct Output {
  std::span<std::byte> bytes;
  ElementType type = ElementType::kF32;
};

struct Ids {
  std::span<const int32_t> values;
  Shape shape;  // [T, U]
};

struct MulMat {
  std::string weight;
};

struct MulMatId {
  std::string weight;
  Ids ids;
};

struct FfnWeights {
  std::string gate;  // Empty where `up` holds both.
  std::string up;
  std::string down;
};

struct ExpertFfn {
  std::variant<std::string, FfnWeights> layer;  // Such as "blk.0", or each weight by name.
  std::optional<Ids> ids;                       // None for a dense FFN.
  std::span<const float> router_weights;        // One for each id.
  std::optional<Activation> activation;         // By default, that of the model's architecture.
  bool omit_biases = false;
};

// The memory behind its spans is the caller's. It must stay valid until the call is done, and is not touched after.
struct Call {
  std::string model;  // May be empty while the server holds only one.
  std::variant<MulMat, MulMatId, ExpertFfn> operation;
  Input x;
  Output y;
  Precision precision = Precision::kDefault;
  bool reproducible = false;
  std::optional<absl::Duration> timeout;  // By default, the client's.
};

struct Reply {
  Shape shape;  // The result's.
  uint64_t model_digest = 0;
  uint32_t batch_requests = 0;  // The most requests, this one included, that went through the weights together.
};

}  // namespace quern::client
