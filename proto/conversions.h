// Between the API's enums and Quern's own. A proto enum can hold any number, so reading one can fail.
#pragma once

#include <optional>

#include "kernels/formats/element.h"
#include "kernels/formats/operation.h"
#include "quern/v1/compute.pb.h"

namespace quern {

v1::ElementType ToProto(ElementType type);
v1::Precision ToProto(Precision precision);
v1::Activation ToProto(Activation activation);

// An unspecified type is F32 and an unspecified precision is the default. An unspecified activation has no value.
std::optional<ElementType> FromProto(v1::ElementType type);
std::optional<Precision> FromProto(v1::Precision precision);
std::optional<Activation> FromProto(v1::Activation activation);

}  // namespace quern
