// The gRPC transport, with gRPC's headers kept out of sight.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/backend.h"

namespace quern {

class GrpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Backend& backend);

  // Follows Stop.
  virtual ~GrpcServer() = default;

  // That of --listen, or the one chosen for port 0.
  virtual int port() const = 0;

  // Follows each change of the frontend's phase.
  virtual void AnnouncePhase() = 0;

  // Lets open calls finish until the deadline, cancels the rest, and returns when all have gone. The frontend is
  // stopping, and the scheduler still runs.
  virtual void Stop(absl::Time deadline) = 0;
};

}  // namespace quern
