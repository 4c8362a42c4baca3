#include "proto/conversions.h"

namespace quern {
namespace {

// Each API enum lists the same values in the same order as ours, after its UNSPECIFIED.
constexpr int Number(auto value) { return static_cast<int>(value) + 1; }

static_assert(Number(ElementType::kF16) == v1::ELEMENT_TYPE_F16 && Number(ElementType::kBF16) == v1::ElementType_MAX);
static_assert(Number(Precision::kExact) == v1::PRECISION_EXACT && Number(Precision::kInt8) == v1::Precision_MAX);
static_assert(Number(Activation::kGeglu) == v1::ACTIVATION_GEGLU &&
              Number(Activation::kGegluErf) == v1::ACTIVATION_GEGLU_ERF &&
              Number(Activation::kGegluQuick) == v1::ACTIVATION_GEGLU_QUICK &&
              Number(Activation::kReglu) == v1::ACTIVATION_REGLU &&
              Number(Activation::kSwigluOai) == v1::Activation_MAX);

template <typename Ours>
std::optional<Ours> FromNumber(int number, int largest) {
  return number >= 1 && number <= largest ? std::optional(static_cast<Ours>(number - 1)) : std::nullopt;
}

}  // namespace

v1::ElementType ToProto(ElementType type) { return static_cast<v1::ElementType>(Number(type)); }
v1::Precision ToProto(Precision precision) { return static_cast<v1::Precision>(Number(precision)); }
v1::Activation ToProto(Activation activation) { return static_cast<v1::Activation>(Number(activation)); }

std::optional<ElementType> FromProto(v1::ElementType type) {
  return type == v1::ELEMENT_TYPE_UNSPECIFIED ? ElementType::kF32 : FromNumber<ElementType>(type, v1::ElementType_MAX);
}

std::optional<Precision> FromProto(v1::Precision precision) {
  return precision == v1::PRECISION_UNSPECIFIED ? Precision::kDefault
                                                : FromNumber<Precision>(precision, v1::Precision_MAX);
}

std::optional<Activation> FromProto(v1::Activation activation) {
  return FromNumber<Activation>(activation, v1::Activation_MAX);
}

}  // namespace quern
