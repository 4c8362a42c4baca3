#include "server/scheduling/fair_queue.h"

#include <algorithm>

#include "kernels/formats/rounding.h"

namespace quern {
namespace {

// Halving a product is worth its second pass over the weights only if a half takes at most this part of the time.
constexpr double kWorthwhileCut = 0.7;
// Cuts at multiples of this leave whole tiles, and tensors aligned to 16 bytes.
constexpr uint64_t kTokenStep = 16;

Share PartOf(const Job& job, uint32_t first, uint32_t tokens) {
  Share part = job.share;
  part.routing = job.share.routing.Slice(first, tokens);
  part.input.offset += first * job.input_token_bytes;
  part.output.offset += first * job.output_token_bytes;
  return part;
}

absl::Status Verdict(const Job& job, absl::Time now) {
  if (job.deadline <= now) return absl::DeadlineExceededError("the deadline passed while the request was queued");
  if (job.cancelled != nullptr && *job.cancelled) return absl::CancelledError("the caller has gone");
  return absl::OkStatus();
}

}  // namespace

void FairQueue::Push(Job& job) {
  // What a client took while nobody else waited is not held against it. This also bounds the table.
  if (waiting_.empty()) next_turn_.erase(next_turn_.begin(), next_turn_.end());
  absl::Duration& next = next_turn_[job.client];
  const absl::Duration turn = std::max(next, current_turn_);
  next = turn + job.cost_;
  Insert({turn, &job});
}

void FairQueue::Insert(Entry entry) {
  waiting_.insert(std::ranges::upper_bound(waiting_, entry.turn, {}, &Entry::turn), entry);
}

std::vector<Job*> FairQueue::DropDead(absl::Time now, const absl::Status& failure) {
  std::vector<Job*> dead;
  std::erase_if(waiting_, [&](const Entry& entry) {
    Job& job = *entry.job;
    job.status.Update(failure.ok() ? Verdict(job, now) : failure);
    if (!job.status.ok()) dead.push_back(&job);
    return !job.status.ok();
  });
  return dead;
}

Batch FairQueue::Take(absl::Duration slice) {
  Batch batch;
  while (!waiting_.empty()) {
    const Job& lead = *waiting_.front().job;
    const uint32_t slots = lead.share.routing.slots;
    // Jobs may differ in slots, so a product is sized in rows: tokens times slots.
    uint64_t rows = 0;
    for (const auto& [turn, job] : waiting_) {
      if (job->operation != lead.operation) continue;
      rows += uint64_t{job->share.routing.tokens - job->tokens_taken_} * job->share.routing.slots;
    }
    const auto [tokens, estimate] = CutToSlice(lead, CeilDiv(rows, slots), slice);
    if (!batch.products.empty() && batch.estimate + estimate > slice) break;
    batch.estimate += estimate;
    current_turn_ = waiting_.front().turn;
    TakeProduct(tokens * slots, batch);
    // The rest of a product that was cut waits, or the batch could hold a job twice.
    if (tokens * slots < rows) break;
  }
  return batch;
}

// Reading the weights costs the same for few tokens as for many, so a slice is exceeded where cutting would only
// repeat that.
FairQueue::Cut FairQueue::CutToSlice(const Job& lead, uint64_t tokens, absl::Duration slice) const {
  const Routing& routing = lead.share.routing;
  const auto cut_at = [&](uint64_t count) {
    return Cut{count, count == routing.tokens ? lead.cost_ : engine_.Estimate(lead.operation, count, routing.slots)};
  };
  Cut whole = cut_at(tokens);
  while (whole.estimate > slice && whole.tokens > 1) {
    const uint64_t half = CeilDiv(whole.tokens, 2);
    const Cut part = cut_at(half > 4 * kTokenStep ? RoundUp(half, kTokenStep) : half);
    if (part.estimate > kWorthwhileCut * whole.estimate) break;
    whole = part;
  }
  return whole;
}

void FairQueue::TakeProduct(uint64_t rows, Batch& batch) {
  Product& product = batch.products.emplace_back(Product{.operation = waiting_.front().job->operation});
  Entry rest{.job = nullptr};
  std::erase_if(waiting_, [&](const Entry& entry) {
    Job& job = *entry.job;
    if (rows == 0 || job.operation != product.operation) return false;
    const Routing& routing = job.share.routing;
    const uint32_t left = routing.tokens - job.tokens_taken_;
    const uint32_t tokens = divisible_ ? std::min<uint64_t>(left, CeilDiv(rows, routing.slots)) : left;
    product.shares.push_back(PartOf(job, job.tokens_taken_, tokens));
    batch.jobs.push_back(&job);
    job.tokens_taken_ += tokens;
    rows -= std::min(rows, uint64_t{tokens} * routing.slots);
    if (tokens < left) {
      ++job.holders_;
      rest = {entry.turn + job.cost_ * tokens / routing.tokens, &job};
    }
    return true;
  });
  if (rest.job != nullptr) Insert(rest);
}

}  // namespace quern
