#include "bench/ggml/backend.h"

#include <cstdio>
#include <filesystem>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace quern {

absl::StatusOr<ggml_backend_reg_t> LoadGgmlBackend(const std::string& library) {
  ggml_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  // Without GGML_BACKEND_DL, as in conda-forge's llama.cpp, libggml has registered its back ends already.
  const std::string stem = std::filesystem::path(library).stem();
  ggml_backend_reg_t backend = ggml_backend_reg_by_name(stem.substr(stem.rfind('-') + 1).c_str());
  if (!backend) backend = ggml_backend_load(library.c_str());
  if (!backend) return absl::NotFoundError(absl::StrCat("ggml could not load the back end ", library));
  return backend;
}

absl::StatusOr<ggml_backend_dev_t> LoadGgmlDevice(const std::string& library) {
  ABSL_ASSIGN_OR_RETURN(ggml_backend_reg_t backend, LoadGgmlBackend(library));
  if (ggml_backend_reg_dev_count(backend) == 0) return absl::NotFoundError(absl::StrCat(library, " finds no device"));
  return ggml_backend_reg_dev_get(backend, 0);
}

}  // namespace quern
