// Exchanges over gRPC, as messages on long-lived streams or as unary calls, all on one completion queue.
#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <cstring>
#include <deque>
#include <limits>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"
#include "client/channel.h"
#include "client/messages.h"
#include "client/transport.h"
#include "quern/v1/compute.grpc.pb.h"

namespace quern::client {
namespace {

using Stub = v1::ComputeService::Stub;

// What each tag on the completion queue points to.
using Event = absl::AnyInvocable<void(bool ok)>;

gpr_timespec FromNow(Clock::time_point time) {
  return gpr_time_from_nanos(std::chrono::nanoseconds(time - Clock::now()).count(), GPR_TIMESPAN);
}

// gRPC cannot be given the caller's own memory: it holds what it sends for as long as a socket is stalled, which may
// be long past the deadline. One block, rather than a Cord's usual pages, keeps the rest of the way free of copies.
absl::Cord CopyToCord(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  auto block = std::make_unique_for_overwrite<char[]>(bytes.size());
  std::memcpy(block.get(), bytes.data(), bytes.size());
  const std::string_view view(block.get(), bytes.size());
  return absl::MakeCordFromExternal(view, [block = std::move(block)] {});
}

absl::Status BuildRequest(const Exchange& exchange, v1::StreamRequest& request) {
  // gRPC aborts on a message that protobuf cannot hold.
  constexpr uint64_t kMaxMessageBytes = std::numeric_limits<int32_t>::max() - 1024;
  v1::Tensor& x = FillRequest(*exchange.call, exchange.pinned_digest, request);
  const uint64_t bytes = request.ByteSizeLong() + exchange.call->x.bytes.size();
  if (bytes > kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat("the request has %d bytes; gRPC's limit is 2 GiB", bytes));
  }
  x.set_data(CopyToCord(exchange.call->x.bytes));
  return absl::OkStatus();
}

absl::StatusOr<Reply> Deliver(const v1::ComputeResponse& response, const Call& call) {
  const absl::Cord& data = response.y().data();
  ABSL_ASSIGN_OR_RETURN(Reply reply, ReadReply(response, data.size(), call));
  std::ignore = absl::CopyCordToSpan(data, {reinterpret_cast<char*>(call.y.bytes.data()), call.y.bytes.size()});
  return reply;
}

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(const Options& options)
      : Transport(options),
        address_(options.address),
        stubs_(options.connections_per_thread),
        streams_(options.unary ? 0 : options.streams_per_thread) {}

  ~GrpcTransport() override {
    for (const std::unique_ptr<Stream>& stream : streams_) {
      if (stream) stream->context.TryCancel();
    }
    for (const std::unique_ptr<UnaryCall>& call : unary_calls_) call->context.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

 private:
  struct Stream {
    size_t index = 0;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::StreamRequest, v1::StreamResponse>> rpc;
    v1::StreamResponse response;
    std::deque<uint64_t> unsent;
    absl::flat_hash_set<uint64_t> unanswered;  // The unsent too.
    bool writing = true;                       // Opening counts as the first write.
    bool reading = false;
    bool broken = false;
    Event on_written;
    Event on_read;
  };

  struct UnaryCall {
    uint64_t tag = 0;
    size_t connection = 0;
    bool second_try = false;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::ComputeResponse>> rpc;
    v1::ComputeResponse response;
    grpc::Status status;
    Event on_finished;
  };

  void Send(uint64_t tag) override {
    if (streams_.empty()) return SendUnary(tag, ++cursor_ % stubs_.size(), /*second_try=*/false);
    Stream& stream = NextStream();
    stream.unsent.push_back(tag);
    stream.unanswered.insert(tag);
    WriteNext(stream);
  }

  bool Receive(Clock::time_point until) override {
    void* event = nullptr;
    bool ok = false;
    const gpr_timespec deadline = until == kAtOnce ? gpr_inf_past(GPR_CLOCK_MONOTONIC) : FromNow(until);
    if (queue_.AsyncNext(&event, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
    (*static_cast<Event*>(event))(ok);
    spent_stream_.reset();
    spent_call_.reset();
    return true;
  }

  void Interrupt() override {
    // An alarm that is destroyed goes straight to gRPC's pool. One that is due would wait for its timer thread first.
    grpc::Alarm().Set(&queue_, FromNow(Clock::now() + std::chrono::hours(1)), &on_alarm_);
  }

  Stub& Connection(size_t index) {
    if (!stubs_[index]) stubs_[index] = v1::ComputeService::NewStub(OpenChannel(address_));
    return *stubs_[index];
  }

  // Takes the streams in turn, passing over busy ones while some are free.
  Stream& NextStream() {
    size_t index = 0;
    for (size_t tried = 0; tried <= streams_.size(); ++tried) {
      index = ++cursor_ % streams_.size();
      if (!streams_[index] || streams_[index]->unanswered.empty()) break;
    }
    if (!streams_[index]) Open(index);
    return *streams_[index];
  }

  void Open(size_t index) {
    Stream& stream = *(streams_[index] = std::make_unique<Stream>());
    stream.index = index;
    stream.on_written = [this, &stream](bool ok) {
      stream.writing = false;
      if (!ok || stream.broken) return Break(stream);
      WriteNext(stream);
    };
    stream.on_read = [this, &stream](bool ok) {
      stream.reading = false;
      if (!ok) return Break(stream);
      Accept(stream);
      // Setting up a read takes microseconds, so after the last reply it waits until the next request has left.
      if (stream.broken || !stream.unanswered.empty()) KeepReading(stream);
    };
    stream.rpc = Connection(index % stubs_.size()).AsyncStream(&stream.context, &queue_, &stream.on_written);
  }

  static void KeepReading(Stream& stream) {
    if (!std::exchange(stream.reading, true)) stream.rpc->Read(&stream.response, &stream.on_read);
  }

  void WriteNext(Stream& stream) {
    while (!stream.writing && !stream.broken && !stream.unsent.empty()) {
      const uint64_t tag = stream.unsent.front();
      stream.unsent.pop_front();
      v1::StreamRequest request;
      if (!Prepare(tag, request)) {
        stream.unanswered.erase(tag);
        continue;
      }
      request.set_tag(tag);
      request.set_timeout_micros(Find(tag)->MicrosecondsLeft());
      stream.writing = true;
      stream.rpc->Write(request, &stream.on_written);
      KeepReading(stream);
    }
  }

  // False if the exchange has ended instead.
  bool Prepare(uint64_t tag, v1::StreamRequest& request) {
    const Exchange* exchange = Find(tag);
    if (exchange == nullptr) return false;
    const absl::Status status = BuildRequest(*exchange, request);
    if (!status.ok()) End(tag, status);
    return status.ok();
  }

  void Accept(Stream& stream) {
    const v1::StreamResponse& response = stream.response;
    stream.unanswered.erase(response.tag());
    if (response.code() != 0) {
      End(response.tag(), StatusOf(response));
    } else if (const Exchange* exchange = Find(response.tag())) {
      End(response.tag(), Deliver(response.result(), *exchange->call));
    }
    stream.response.Clear();
  }

  // A stream ends when the server restarts, perhaps long before this thread looks, or over one oversized request.
  // Each of its exchanges gets a second try as a unary call, and so a status that is its own.
  void Break(Stream& stream) {
    stream.broken = true;
    if (stream.reading) return;  // Replies may still be waiting, and the failed read that follows them.
    if (stream.writing) return stream.context.TryCancel();
    const size_t connection = stream.index % stubs_.size();
    stubs_[connection].reset();
    for (const uint64_t tag : stream.unanswered) SendUnary(tag, connection, /*second_try=*/true);
    spent_stream_ = std::move(streams_[stream.index]);
  }

  void SendUnary(uint64_t tag, size_t connection, bool second_try) {
    v1::StreamRequest request;
    if (!Prepare(tag, request)) return;
    UnaryCall& call = **unary_calls_.insert(std::make_unique<UnaryCall>()).first;
    call.tag = tag;
    call.connection = connection;
    call.second_try = second_try;
    call.on_finished = [this, &call](bool) { Finish(call); };
    call.context.set_deadline(FromNow(Find(tag)->deadline));
    Stub& stub = Connection(connection);
    call.rpc = request.has_mul_mat()      ? stub.AsyncMulMat(&call.context, request.mul_mat(), &queue_)
               : request.has_mul_mat_id() ? stub.AsyncMulMatId(&call.context, request.mul_mat_id(), &queue_)
                                          : stub.AsyncExpertFfn(&call.context, request.expert_ffn(), &queue_);
    call.rpc->Finish(&call.response, &call.status, &call.on_finished);
  }

  void Finish(UnaryCall& call) {
    // A failed channel refuses calls until its backoff ends, even once the server is back.
    const bool unavailable = call.status.error_code() == grpc::StatusCode::UNAVAILABLE;
    if (unavailable) stubs_[call.connection].reset();
    if (unavailable && !call.second_try) {
      SendUnary(call.tag, call.connection, /*second_try=*/true);
    } else if (!call.status.ok()) {
      End(call.tag, FromGrpc(call.status, address_));
    } else if (const Exchange* exchange = Find(call.tag)) {
      End(call.tag, Deliver(call.response, *exchange->call));
    }
    spent_call_ = std::move(unary_calls_.extract(&call).value());
  }

  const std::string address_;
  grpc::CompletionQueue queue_;
  std::vector<std::unique_ptr<Stub>> stubs_;      // Null until needed.
  std::vector<std::unique_ptr<Stream>> streams_;  // Likewise.
  size_t cursor_ = 0;
  absl::flat_hash_set<std::unique_ptr<UnaryCall>> unary_calls_;

  // The owner of the running event, if that is its last.
  std::unique_ptr<Stream> spent_stream_;
  std::unique_ptr<UnaryCall> spent_call_;

  Event on_alarm_ = [](bool) {};
};

}  // namespace

std::unique_ptr<Transport> NewGrpcTransport(const Options& options) { return std::make_unique<GrpcTransport>(options); }

}  // namespace quern::client
