#include "server/rpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/shared_memory.h"
#include "proto/tuning.h"
#include "server/clock.h"
#include "server/rpc/admin_service.h"
#include "server/rpc/compute_service.h"
#include "server/rpc/health_service.h"
#include "server/rpc/rpc.h"

namespace quern {
namespace {

constexpr int kStreamsPerConnection = 4096;
// For the blocking calls: health checks, listings and reflection, beside the loads.
constexpr int kBlockingThreads = 64;
// For the last replies to leave, after their calls have finished.
constexpr std::chrono::milliseconds kFlushTime(250);

void Configure(grpc::ServerBuilder& builder, const Limits& limits) {
  for (const auto& [name, value] : TransportArguments()) builder.AddChannelArgument(name, value);
  // Otherwise a second server, with other weights, could take half of this port's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
  // Clients may probe a quiet connection once a second.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_request_bytes));
  // Tensors do not compress, and inflating would let a small message cost a network thread a large one's time.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Messages that are still arriving are outside the queue's count, so gRPC gets a bound of its own.
  grpc::ResourceQuota quota;
  quota.Resize(limits.max_queued_bytes + 2 * limits.max_request_bytes);
  quota.SetMaxThreads(kBlockingThreads + static_cast<int>(limits.max_loads));
  builder.SetResourceQuota(quota);
}

class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(const Backend& backend) : compute_(backend), admin_(backend), health_(backend) {}

  absl::Status Listen(const Backend& backend) {
    const ServerOptions& options = backend.options;
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    Configure(builder, options.limits);
    builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &port_);
    if (!options.shm_socket.empty()) {
      builder.AddListeningPort("unix:" + ShmGrpcPath(options.shm_socket), grpc::InsecureServerCredentials());
    }
    builder.RegisterService(&compute_).RegisterService(&admin_).RegisterService(&health_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    hub_.emplace(backend, *queue_);
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on --listen ", options.listen,
                                                 ": it is in use, or not an address of this machine"));
    }
    compute_.Listen(*hub_);
    health_.Listen(*hub_);
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void AnnouncePhase() override { hub_->AnnouncePhase(); }

  void Stop(absl::Time deadline) override {
    // gRPC's own graceful shutdown would also wait for every idle client to acknowledge it.
    WaitUntil([&] { return hub_->open_calls() == 0; }, deadline);
    server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
    WaitUntil([&] { return hub_->calls() == 0; }, absl::InfiniteFuture());
    hub_->poller.Stop();
    server_.reset();
  }

 private:
  ComputeService compute_;
  AdminService admin_;
  HealthService health_;
  int port_ = 0;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<RpcHub> hub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Backend& backend) {
  auto server = std::make_unique<RunningServer>(backend);
  ABSL_RETURN_IF_ERROR(server->Listen(backend));
  return server;
}

}  // namespace quern
