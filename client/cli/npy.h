// NumPy's .npy files.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quern {

// Row-major and in this machine's byte order, whatever the file's.
template <typename T>
struct NpyArray {
  std::vector<uint64_t> shape;
  std::vector<T> values;
};

// T is float, which takes floats and integers of any width, or int32_t, which takes integers. A value that T cannot
// hold is an error.
template <typename T>
absl::StatusOr<NpyArray<T>> ParseNpy(std::string_view contents);

// As ParseNpy, with errors that name the file.
template <typename T>
absl::StatusOr<NpyArray<T>> ReadNpy(const std::string& path);

absl::Status WriteNpy(const std::string& path, std::span<const uint64_t> shape, std::span<const float> values);

}  // namespace quern
