// Settings that both ends need for tensor traffic. Everything stays correct without them, only slower.
#pragma once

#include <cstdint>
#include <span>

namespace quern {

// The cores that this process may run on, which in a container may be far fewer than the machine has.
uint32_t UsableCores();

// Those that one end may keep busy with messages. That leaves as many for the other end, and some for the scheduler.
inline uint32_t NetworkCores() { return UsableCores() * 3 / 8; }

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

// Makes the heap keep up to 64 MiB of freed pages a thread. By default it returns them, and each large message then
// spends most of its time faulting them back in. This too is for a program's main alone.
void KeepFreedPages();

}  // namespace quern
