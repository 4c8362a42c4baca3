#include "server/rpc/health_service.h"

#include <memory>

namespace quern {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

HealthCheckResponse::ServingStatus StatusOf(const std::string& service, ServerPhase phase) {
  if (!service.empty() && service != "quern.v1.ComputeService" && service != "quern.v1.AdminService") {
    return HealthCheckResponse::SERVICE_UNKNOWN;
  }
  return phase == ServerPhase::kServing ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
}

class WatchRpc final : public Rpc {
 public:
  WatchRpc(RpcHub& hub, HealthService& service) : Rpc(hub), service_(service) {}

 private:
  void Request(Task* tag) override {
    service_.RequestWatch(&context_, &request_, &writer_, &hub_.queue, &hub_.queue, tag);
  }

  void Accepted() override {
    std::make_shared<WatchRpc>(hub_, service_)->Listen();
    FollowPhase();
    Resume();
  }

  void Resume() {
    {
      const absl::MutexLock lock(mutex_);
      idle_ = true;
    }
    Reconsider();
  }

  void Reconsider() override {
    const absl::MutexLock lock(mutex_);
    if (!idle_ || cancelled_) return;
    const ServerPhase phase = hub_.backend.frontend.phase();
    if (const auto status = StatusOf(request_.service(), phase); status != sent_.status()) {
      idle_ = false;
      sent_.set_status(status);
      writer_.Write(sent_, written_.Begin());
    } else if (phase == ServerPhase::kStopping) {
      idle_ = false;
      writer_.Finish(ToGrpc(hub_.backend.frontend.Serving()), finished_.Begin());
    }
  }

  HealthService& service_;
  HealthCheckRequest request_;
  grpc::ServerAsyncWriter<HealthCheckResponse> writer_{&context_};
  Step written_{*this, [this](bool) { Resume(); }};

  absl::Mutex mutex_;
  bool idle_ ABSL_GUARDED_BY(mutex_) = false;
  HealthCheckResponse sent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void HealthService::Listen(RpcHub& hub) { std::make_shared<WatchRpc>(hub, *this)->Listen(); }

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const HealthCheckRequest* request,
                                  HealthCheckResponse* response) {
  response->set_status(StatusOf(request->service(), backend_.frontend.phase()));
  if (response->status() != HealthCheckResponse::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::StatusCode::NOT_FOUND, "no such service; expected \"\", quern.v1.ComputeService or AdminService"};
}

}  // namespace quern
