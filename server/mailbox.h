// A queue between threads that a polling consumer can check without taking a lock.
#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace quern {

// Push and empty are sequentially consistent, so a consumer that announces its sleep and then finds the box empty is
// seen asleep by the next producer.
template <typename T>
class Mailbox {
 public:
  void Push(T item) {
    const absl::MutexLock lock(mutex_);
    items_.push_back(std::move(item));
    has_items_ = true;
  }

  std::optional<T> Pop() {
    if (empty()) return std::nullopt;
    const absl::MutexLock lock(mutex_);
    if (items_.empty()) return std::nullopt;
    std::optional<T> item = std::move(items_.front());
    items_.pop_front();
    if (items_.empty()) has_items_ = false;
    return item;
  }

  bool empty() const { return !has_items_; }

  // Sleeps until there is an item.
  void Wait() { const absl::MutexLock lock(mutex_, absl::Condition(this, &Mailbox::HasItems)); }

 private:
  bool HasItems() const { return has_items_; }

  absl::Mutex mutex_;
  std::deque<T> items_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_items_ = false;
};

}  // namespace quern
