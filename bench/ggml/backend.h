// Loads one of ggml's back ends from a library that is named at run time.
#pragma once

#include <ggml-backend.h>

#include <string>

#include "absl/status/statusor.h"

namespace quern {

absl::StatusOr<ggml_backend_reg_t> LoadGgmlBackend(const std::string& library);

// The first device of that back end.
absl::StatusOr<ggml_backend_dev_t> LoadGgmlDevice(const std::string& library);

}  // namespace quern
