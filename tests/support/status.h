// Assertions about absl::Status and absl::StatusOr. Packaged builds of Abseil leave its own matchers out.
#pragma once

#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"

namespace quern {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The value of a step that a test builds on and does not examine.
template <typename T>
T Must(absl::StatusOr<T> result) {
  CHECK_OK(result.status());
  return *std::move(result);
}

MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return status.code() == code && status.message().find(text) != std::string::npos;
}

}  // namespace quern

#define EXPECT_OK(expression) EXPECT_EQ(::quern::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::quern::StatusOf(expression), absl::OkStatus())
