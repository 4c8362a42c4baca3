// A client's memfd, mapped so that nothing the client does can fault the server. Its contents may change at any time.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/engine/engine.h"
#include "proto/shared_memory.h"
#include "server/budget.h"

namespace quern {

class ClientMemory {
 public:
  static absl::StatusOr<std::unique_ptr<ClientMemory>> Map(int memfd, Budget& budget, Engine& engine);
  ClientMemory(const ClientMemory&) = delete;
  ClientMemory& operator=(const ClientMemory&) = delete;
  ~ClientMemory();

  ShmControl& control() const { return *reinterpret_cast<ShmControl*>(bytes_.data()); }

  // INVALID_ARGUMENT, naming `field`, unless the region is aligned and lies in the data area.
  absl::StatusOr<std::span<std::byte>> Resolve(std::string_view field, ShmRegion region, uint64_t alignment) const;

  // The whole memory as the GPU reaches it, or null where it cannot and tensors must be copied.
  const HostBuffer* imported() const { return imported_.get(); }

 private:
  ClientMemory() = default;

  Budget::Reservation reservation_;
  std::span<std::byte> address_range_;  // Has room to align `bytes_`.
  std::span<std::byte> bytes_;
  std::unique_ptr<HostBuffer> imported_;
};

}  // namespace quern
