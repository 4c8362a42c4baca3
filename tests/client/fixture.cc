#include "tests/client/fixture.h"

#include <cstdlib>

#include "proto/tuning.h"

namespace quern::client {
namespace {

// Stops the server while an unclean exit can still fail the run.
struct ServerOwner : testing::Environment {
  void SetUp() override {
    if (OnPollingThreads()) KeepGrpcOnPollingThreads();
  }
  void TearDown() override { server.reset(); }

  std::unique_ptr<ServerProcess> server;
};

ServerOwner* const kOwner = static_cast<ServerOwner*>(testing::AddGlobalTestEnvironment(new ServerOwner));

}  // namespace

bool OnPollingThreads() { return std::getenv("QUERN_TEST_POLLING_THREADS") != nullptr; }

ServerProcess& SharedServer() {
  if (!kOwner->server) kOwner->server = Must(ServerProcess::Start({TestData("moe.gguf")}));
  return *kOwner->server;
}

}  // namespace quern::client
