// gRPC settings that both ends need for tensor traffic. Everything stays correct without them, only slower.
#pragma once

#include <span>

namespace quern {

struct ChannelArgument {
  const char* name;
  int value;
};

// For ChannelArguments::SetInt and ServerBuilder::AddChannelArgument.
std::span<const ChannelArgument> TransportArguments();

// Makes gRPC do its socket work on the threads that poll completion queues instead of handing it to a pool, which
// halves a small call's time. It changes the whole process, so only a program's main may call it, before any thread
// starts or gRPC is used. A GRPC_EXPERIMENTS that is already set wins.
void KeepGrpcOnPollingThreads();

}  // namespace quern
