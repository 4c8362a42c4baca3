// A limit on something that many threads take and give back, such as queued bytes.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace quern {

class Budget {
  struct Return {
    uint64_t amount;
    void operator()(Budget* budget) const { budget->used_ -= amount; }
  };

 public:
  // Gives its amount back when destroyed. The budget outlives it.
  using Reservation = std::unique_ptr<Budget, Return>;

  explicit Budget(uint64_t limit) : limit_(limit) {}

  // Null if that much is not left.
  Reservation Reserve(uint64_t amount) {
    uint64_t used = used_;
    do {
      if (amount > limit_ - used) return nullptr;
    } while (!used_.compare_exchange_weak(used, used + amount));
    return {this, Return{amount}};
  }

  uint64_t limit() const { return limit_; }
  uint64_t used() const { return used_; }

 private:
  const uint64_t limit_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace quern
