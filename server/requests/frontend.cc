#include "server/requests/frontend.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace quern {
namespace {

// Stands for a call's bookkeeping here and in gRPC, so that the byte limit bounds the number of tiny requests too.
constexpr uint64_t kCallOverheadBytes = 16 << 10;

}  // namespace

absl::Status Frontend::Admit(const Request& request, uint64_t message_bytes, Call& call) {
  ABSL_RETURN_IF_ERROR(Serving());
  Work& work = call.work;
  ABSL_RETURN_IF_ERROR(Validate(request, store_, limits_, work));

  const uint64_t bytes = kCallOverheadBytes + message_bytes + request.x_bytes + work.result_bytes +
                         work.batch_ids.size() * sizeof(int32_t);
  call.reservation = queued_bytes_.Reserve(bytes);
  if (call.reservation == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request needs ", bytes, " bytes of the queue; --max-queued-bytes is ", queued_bytes_.limit(),
        bytes > queued_bytes_.limit() ? ", so send fewer tokens at once" : " and it is full, so try again"));
  }
  call.reserved_bytes = bytes;
  call.input_bytes = request.x_bytes;
  call.operation = std::move(work.operation);
  call.share = {.routing = work.routing, .input = {.type = request.x_type}, .output = {.type = work.result_type}};
  if (work.routing.tokens > 0) {
    call.input_token_bytes = request.x_bytes / work.routing.tokens;
    call.output_token_bytes = work.result_bytes / work.routing.tokens;
  }
  return absl::OkStatus();
}

absl::Status Frontend::Stage(Call& call) {
  if (call.share.routing.tokens == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(call.input, engine_.Allocate(call.input_bytes, HostUse::kInput));
  ABSL_ASSIGN_OR_RETURN(call.output, engine_.Allocate(call.work.result_bytes, HostUse::kOutput));
  call.share.input.buffer = call.input.get();
  call.share.output.buffer = call.output.get();
  return absl::OkStatus();
}

void Frontend::Submit(Call& call) {
  if (call.status.ok() && call.share.routing.tokens > 0) {
    scheduler_.Submit(call);
  } else {
    call.Done();
  }
}

void Frontend::Finish(Call& call) {
  metrics_.CountCall({.kind = call.kind,
                      .transport = call.transport,
                      .code = call.status.code(),
                      .queue_time = call.dispatched - call.received,
                      .total_time = Now() - call.received,
                      .input_bytes = call.input_bytes,
                      .output_bytes = call.work.result_bytes});
  call.input.reset();
  call.operation = {};
}

absl::Status Frontend::Serving() const {
  const ServerPhase phase = phase_;
  if (phase == ServerPhase::kServing) return absl::OkStatus();
  return absl::UnavailableError(phase == ServerPhase::kStarting ? "the server is still loading its models"
                                                                : "the server is stopping");
}

void Frontend::Enter(ServerPhase phase) {
  ServerPhase current = phase_;
  while (current < phase && !phase_.compare_exchange_weak(current, phase)) {
  }
}

}  // namespace quern
