#include "client/parts.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "client/shm_session.h"
#include "kernels/formats/rounding.h"

namespace quern::client {
namespace {

// Well inside a server's default limits on a request and on a reply.
constexpr uint64_t kMaxPartBytes = 32 << 20;

template <typename AnyCall>
auto* IdsOf(AnyCall& call) {
  auto* product = std::get_if<MulMatId>(&call.operation);
  auto* ffn = std::get_if<ExpertFfn>(&call.operation);
  return product ? &product->ids : ffn && ffn->ids ? &*ffn->ids : nullptr;
}

// Whether the first dimension of everything in the call counts the same, independent tokens.
bool IsByToken(const Call& call) {
  const size_t rank = call.x.shape.size();
  if (rank != 2 && !(rank == 3 && std::holds_alternative<MulMatId>(call.operation))) return false;
  const uint64_t tokens = call.x.shape[0];
  if (tokens == 0 || call.x.bytes.size() % tokens != 0 || call.y.bytes.size() % tokens != 0) return false;
  const auto* ffn = std::get_if<ExpertFfn>(&call.operation);
  if (ffn && ffn->router_weights.size() % tokens != 0) return false;
  const Ids* ids = IdsOf(call);
  return !ids || (ids->shape.size() == 2 && ids->shape[0] == tokens && ids->values.size() % tokens == 0);
}

Call Part(Call call, uint64_t first, uint64_t count) {
  const uint64_t tokens = call.x.shape[0];
  const auto narrow = [&](auto& rows) {
    rows = rows.subspan(rows.size() / tokens * first, rows.size() / tokens * count);
  };
  narrow(call.x.bytes);
  narrow(call.y.bytes);
  call.x.shape[0] = count;
  if (Ids* ids = IdsOf(call)) {
    narrow(ids->values);
    ids->shape[0] = count;
  }
  if (auto* ffn = std::get_if<ExpertFfn>(&call.operation)) narrow(ffn->router_weights);
  return call;
}

}  // namespace

std::vector<Call> CutIntoParts(const Call& call, const Options& options) {
  const uint64_t bytes = std::max(call.x.bytes.size(), call.y.bytes.size());
  const uint64_t least = options.min_part_bytes * (ShmSocketPath(options.address) ? 4 : 1);
  const uint64_t for_speed = std::min<uint64_t>(options.threads, bytes / least);
  const uint64_t for_limits = CeilDiv(bytes, kMaxPartBytes);
  if (std::max(for_speed, for_limits) < 2 || !IsByToken(call)) return {};

  const uint64_t tokens = call.x.shape[0];
  const uint64_t count = std::min(tokens, std::max(for_speed, for_limits));
  std::vector<Call> parts;
  parts.reserve(count);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t first = tokens * i / count;
    parts.push_back(Part(call, first, tokens * (i + 1) / count - first));
  }
  return parts;
}

absl::StatusOr<Reply> JoinParts(std::span<const Call> parts, std::span<const absl::StatusOr<Reply>> outcomes) {
  Reply whole;
  uint64_t tokens = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const uint64_t end = tokens + parts[i].x.shape[0];
    if (absl::IsInvalidArgument(outcomes[i].status())) {
      return absl::InvalidArgumentError(absl::StrFormat("%s (in the part of the call that has tokens %d to %d)",
                                                        outcomes[i].status().message(), tokens, end - 1));
    }
    if (!outcomes[i].ok()) return outcomes[i].status();
    if (outcomes[i]->batch_requests >= whole.batch_requests) whole = *outcomes[i];
    tokens = end;
  }
  if (!whole.shape.empty()) whole.shape[0] = tokens;
  return whole;
}

}  // namespace quern::client
