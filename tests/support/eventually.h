#pragma once

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace quern {

// Waits for something that another thread or process will do. The limit only keeps a failing test from hanging.
template <typename Condition>
bool Eventually(Condition holds) {
  const absl::Time limit = absl::Now() + absl::Minutes(2);
  while (!holds()) {
    if (absl::Now() > limit) return false;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return true;
}

}  // namespace quern
