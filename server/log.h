#pragma once

#include <cstdio>

#include "absl/strings/str_cat.h"

namespace quern {

// Writes one line to standard error. Text from a client or a file goes through Quoted first.
template <typename... Pieces>
void Log(const Pieces&... pieces) {
  std::fputs(absl::StrCat("quern-server: ", pieces..., "\n").c_str(), stderr);
}

}  // namespace quern
