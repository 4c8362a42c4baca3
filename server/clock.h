// Time for deadlines and polling.
#pragma once

#include <chrono>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace quern {

// Monotonic, so it is not a date and compares only with itself.
inline absl::Time Now() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// For shutting down, where a millisecond does not matter and a condition variable would burden the busy path.
template <typename Condition>
void WaitUntil(Condition holds, absl::Time deadline) {
  while (!holds() && Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
}

// One turn of a polling loop that found nothing. It leaves the core to its other hardware thread.
inline void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace quern
