// How one product is dispatched.
#pragma once

#include <algorithm>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "kernels/plan/variant.h"

namespace quern {

// One dispatch. Its variant's teams divide rows and K; workgroups divide K further into `splits` parts, none empty.
struct Launch {
  Variant variant;
  uint32_t teams_k = 1;  // A power of two.
  uint32_t splits = 1;

  uint32_t teams_m() const { return variant.teams / teams_k; }
  // What one workgroup covers.
  uint32_t row_tiles() const { return teams_m() * variant.row_tiles; }
  uint32_t width() const { return variant.tokens; }
};

// Launches that run side by side, narrowest first. Each group is cut into runs for the widest, and what is left over
// goes to the narrowest that holds it.
struct Plan {
  absl::InlinedVector<Launch, 5> launches;
  double seconds = 0;  // The cost model's forecast.

  // At most one form besides the floats, which always exist.
  Form form() const {
    Form form = Form::kFloats;
    for (const Launch& launch : launches) form = std::max(form, launch.variant.form());
    return form;
  }

  std::string Describe() const {
    std::string text;
    for (const Launch& launch : launches) {
      absl::StrAppendFormat(&text, "%s%s k%d/%d", text.empty() ? "" : " + ", launch.variant.Describe(), launch.teams_k,
                            launch.splits);
    }
    return text;
  }
};

}  // namespace quern
