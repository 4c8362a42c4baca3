#include "server/rpc/compute_service.h"

#include <deque>
#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/requests/messages.h"
#include "server/rpc/model_messages.h"

namespace quern {
namespace {

// Calls of each method that wait for a client, so that a burst need not wait for a thread to make the next.
constexpr int kListeners = 16;
// A stream is not read while it has this much unanswered, which bounds what a client that never reads can hold.
constexpr size_t kStreamRequests = 256;
constexpr uint64_t kStreamBytes = 64 << 20;
constexpr uint64_t kLargeCallBytes = 1 << 20;

void Admit(RpcHub& hub, v1::StreamRequest& message, Call& call) {
  call.status = AdmitAndStage(hub.backend.frontend, message, call);
  if (call.reserved_bytes > kLargeCallBytes) hub.poller.ExpectLargeMessages();
}

class UnaryRpc final : public Rpc, private Call {
 public:
  UnaryRpc(RpcHub& hub, ComputeService& service, RequestKind method)
      : Rpc(hub), Call(Transport::kUnary), service_(service), method_(method) {}

 private:
  void Request(Task* tag) override {
    grpc::ServerCompletionQueue* queue = &hub_.queue;
    switch (method_) {
      case RequestKind::kMulMat:
        return service_.RequestMulMat(&context_, message_.mutable_mul_mat(), &writer_, queue, queue, tag);
      case RequestKind::kMulMatId:
        return service_.RequestMulMatId(&context_, message_.mutable_mul_mat_id(), &writer_, queue, queue, tag);
      case RequestKind::kExpertFfn:
        return service_.RequestExpertFfn(&context_, message_.mutable_expert_ffn(), &writer_, queue, queue, tag);
    }
  }

  void Accepted() override {
    received = Now();
    deadline = received + (absl::FromChrono(context_.deadline()) - absl::Now());
    client = ClientId();
    cancelled = &cancelled_;
    Admit(hub_, message_, *this);
    computed_.Begin();
    hub_.backend.frontend.Submit(*this);
    std::make_shared<UnaryRpc>(hub_, service_, method_)->Listen();
  }

  void Done() override { hub_.poller.Post(computed_); }

  void Reply() {
    hub_.backend.frontend.Finish(*this);
    if (!status.ok()) return writer_.FinishWithError(ToGrpc(status), finished_.Begin());
    v1::ComputeResponse response;
    DescribeResult(*this, response);
    response.mutable_y()->set_data(TakeOutput(*this));
    writer_.Finish(response, grpc::Status::OK, finished_.Begin());
  }

  ComputeService& service_;
  const RequestKind method_;
  v1::StreamRequest message_;  // Wraps the request, so that all transports have one kind of message.
  grpc::ServerAsyncResponseWriter<v1::ComputeResponse> writer_{&context_};
  Step computed_{*this, [this](bool) { Reply(); }};
};

class StreamRpc final : public Rpc {
 public:
  StreamRpc(RpcHub& hub, ComputeService& service) : Rpc(hub), service_(service) {}

 private:
  // Owns itself from its arrival until it runs as a task.
  struct StreamCall final : Call, Task {
    explicit StreamCall(StreamRpc& rpc) : Call(Transport::kStream), stream(rpc.shared_from_this(), &rpc) {}
    void Done() override { stream->hub_.poller.Post(*this); }
    void Run(bool /*ok*/) override {
      const std::unique_ptr<StreamCall> self(this);
      stream->Answer(*this);
    }

    std::shared_ptr<StreamRpc> stream;
    v1::StreamRequest message;
  };

  struct Reply {
    grpc::ByteBuffer bytes;
    uint64_t reserved_bytes = 0;
  };

  void Request(Task* tag) override { service_.RequestStream(&context_, &stream_, &hub_.queue, &hub_.queue, tag); }

  void Accepted() override {
    std::make_shared<StreamRpc>(hub_, service_)->Listen();
    client_ = ClientId();
    const absl::MutexLock lock(mutex_);
    accepted_ = true;
    FollowPhase();
    Advance();
  }

  void Reconsider() override {
    const absl::MutexLock lock(mutex_);
    Advance();
  }

  void OnRead(bool ok) {
    if (!ok) return EndInput(absl::OkStatus());
    auto call = std::make_unique<StreamCall>(*this);
    if (!grpc::SerializationTraits<v1::StreamRequest>::Deserialize(&incoming_, &call->message).ok()) {
      return EndInput(absl::InvalidArgumentError("a message of the stream is not a valid quern.v1.StreamRequest"));
    }
    call->client = client_;
    call->cancelled = &cancelled_;
    Admit(hub_, call->message, *call);
    {
      const absl::MutexLock lock(mutex_);
      if (finishing_) return;
      ++unanswered_;
      unanswered_bytes_ += call->reserved_bytes;
    }
    // The GPU starts before the next read is set up.
    hub_.backend.frontend.Submit(*call.release());
    const absl::MutexLock lock(mutex_);
    reading_ = false;
    Advance();
  }

  void EndInput(const absl::Status& outcome) {
    const absl::MutexLock lock(mutex_);
    if (!outcome_) outcome_ = outcome;
    Advance();
  }

  void Answer(StreamCall& call) {
    hub_.backend.frontend.Finish(call);
    v1::StreamResponse response = DescribeOutcome(call, call.message.tag());
    if (call.status.ok()) response.mutable_result()->mutable_y()->set_data(TakeOutput(call));
    Reply reply{.reserved_bytes = call.reserved_bytes};
    bool own_buffer = false;
    if (!grpc::SerializationTraits<v1::StreamResponse>::Serialize(response, &reply.bytes, &own_buffer).ok()) {
      context_.TryCancel();
      cancelled_ = true;
    }
    const absl::MutexLock lock(mutex_);
    replies_.push_back(std::move(reply));
    Advance();
  }

  void OnWritten(bool ok) {
    if (!ok) cancelled_ = true;
    const absl::MutexLock lock(mutex_);
    writing_ = false;
    DropFirstReply();
    Advance();
  }

  void DropFirstReply() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    --unanswered_;
    unanswered_bytes_ -= replies_.front().reserved_bytes;
    replies_.pop_front();
  }

  // Starts whatever the state now allows. Every change of state ends here.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!accepted_ || finishing_) return;
    if (cancelled_) {
      while (!writing_ && !replies_.empty()) DropFirstReply();
      return;
    }
    if (!writing_ && !replies_.empty()) {
      writing_ = true;
      stream_.Write(replies_.front().bytes, written_.Begin());
    }
    const Frontend& frontend = hub_.backend.frontend;
    if (!outcome_ && frontend.phase() == ServerPhase::kStopping) outcome_ = frontend.Serving();
    if (outcome_ && unanswered_ == 0) {
      finishing_ = true;
      stream_.Finish(ToGrpc(*outcome_), finished_.Begin());
    } else if (!outcome_ && !reading_ && unanswered_ < kStreamRequests && unanswered_bytes_ < kStreamBytes) {
      reading_ = true;
      stream_.Read(&incoming_, read_.Begin());
    }
  }

  ComputeService& service_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  uint64_t client_ = 0;
  grpc::ByteBuffer incoming_;
  Step read_{*this, [this](bool ok) { OnRead(ok); }};
  Step written_{*this, [this](bool ok) { OnWritten(ok); }};

  absl::Mutex mutex_;
  bool accepted_ ABSL_GUARDED_BY(mutex_) = false;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;  // The first of the replies.
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);  // Set once no more is to be read.
  std::deque<Reply> replies_ ABSL_GUARDED_BY(mutex_);
  size_t unanswered_ ABSL_GUARDED_BY(mutex_) = 0;  // Read, and not yet written back.
  uint64_t unanswered_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

absl::Status List(const Backend& backend, const std::string& name, v1::ListModelsResponse& response) {
  // A list made while the first models load would pass for the whole.
  ABSL_RETURN_IF_ERROR(backend.frontend.Serving());
  if (name.empty()) {
    for (const ModelHandle& model : backend.store.List()) *response.add_models() = DescribeModel(*model);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const ModelHandle model, backend.store.Find(name));
  *response.add_models() = DescribeModel(*model);
  return absl::OkStatus();
}

}  // namespace

void ComputeService::Listen(RpcHub& hub) {
  for (int i = 0; i < kListeners; ++i) {
    for (const RequestKind method : {RequestKind::kMulMat, RequestKind::kMulMatId, RequestKind::kExpertFfn}) {
      std::make_shared<UnaryRpc>(hub, *this, method)->Listen();
    }
    std::make_shared<StreamRpc>(hub, *this)->Listen();
  }
}

grpc::Status ComputeService::ListModels(grpc::ServerContext* /*context*/, const v1::ListModelsRequest* request,
                                        v1::ListModelsResponse* response) {
  return Conclude(backend_, "ListModels", List(backend_, request->name(), *response));
}

grpc::Status ComputeService::DescribeServer(grpc::ServerContext* /*context*/,
                                            const v1::DescribeServerRequest* /*request*/,
                                            v1::DescribeServerResponse* response) {
  response->set_version(QUERN_VERSION);
  const DeviceDescription& description = backend_.engine.device();
  const MemoryUse memory = backend_.engine.memory();
  v1::Device& device = *response->mutable_device();
  device.set_name(description.name);
  device.set_driver(description.driver);
  device.set_software(description.software);
  device.set_subgroup_size(description.subgroup_size);
  device.mutable_kernels()->Assign(description.kernels.begin(), description.kernels.end());
  device.set_memory_bytes(description.memory_bytes);
  device.set_weight_bytes(memory.weight_bytes);
  device.set_free_bytes(memory.free_bytes);
  v1::Limits& limits = *response->mutable_limits();
  limits.set_max_request_bytes(backend_.options.limits.max_request_bytes);
  limits.set_max_reply_bytes(backend_.options.limits.max_reply_bytes);
  limits.set_max_queued_bytes(backend_.options.limits.max_queued_bytes);
  limits.set_max_slots(kMaxSlots);
  return Conclude(backend_, "DescribeServer", absl::OkStatus());
}

}  // namespace quern
