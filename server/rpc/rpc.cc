#include "server/rpc/rpc.h"

#include <functional>
#include <string>
#include <vector>

namespace quern {

void RpcHub::AnnouncePhase() {
  std::vector<std::weak_ptr<Rpc>> followers;
  {
    const absl::MutexLock lock(mutex_);
    for (const auto& [key, follower] : followers_) followers.push_back(follower);
  }
  for (const std::weak_ptr<Rpc>& follower : followers) {
    if (const std::shared_ptr<Rpc> rpc = follower.lock()) rpc->Reconsider();
  }
}

Rpc::~Rpc() {
  if (following_) {
    const absl::MutexLock lock(hub_.mutex_);
    hub_.followers_.erase(this);
  }
  if (open_) --hub_.open_calls_;
  --hub_.calls_;
}

void Rpc::Listen() {
  context_.AsyncNotifyWhenDone(ended_.Begin());
  Request(accepted_.Begin());
}

void Rpc::OnAccepted(bool ok) {
  // gRPC never reports the end of a call that did not start.
  if (!ok) return ended_.Abandon();
  open_ = true;
  ++hub_.open_calls_;
  Accepted();
}

void Rpc::OnEnded() {
  if (!context_.IsCancelled()) return;
  cancelled_ = true;
  Reconsider();
}

void Rpc::FollowPhase() {
  following_ = true;
  const absl::MutexLock lock(hub_.mutex_);
  hub_.followers_.emplace(this, weak_from_this());
}

uint64_t Rpc::ClientId() const {
  const std::string peer = context_.peer();  // Such as "ipv4:10.0.0.7:41234".
  return std::hash<std::string_view>()(std::string_view(peer).substr(0, peer.rfind(':')));
}

}  // namespace quern
