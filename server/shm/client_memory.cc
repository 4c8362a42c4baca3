#include "server/shm/client_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace quern {
namespace {

// Touching a page past the end of a file, or a huge page that is not to be had, raises SIGBUS.
absl::StatusOr<uint64_t> SafeSize(int memfd) {
  const int seals = fcntl(memfd, F_GET_SEALS);
  struct statfs system{};
  struct stat file{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(memfd, &system) != 0 || system.f_type == HUGETLBFS_MAGIC ||
      fstat(memfd, &file) != 0) {
    return absl::InvalidArgumentError("the memory is not a memfd of ordinary pages sealed with F_SEAL_SHRINK");
  }
  const uint64_t size = file.st_size;
  if (size > kShmDataOffset && size % kShmAlignment == 0) return size;
  return absl::InvalidArgumentError(absl::StrCat("the memory has ", size, " bytes; expected a multiple of ",
                                                 kShmAlignment, " above ", kShmDataOffset));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ClientMemory>> ClientMemory::Map(int memfd, Budget& budget, Engine& engine) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, SafeSize(memfd));
  std::unique_ptr<ClientMemory> memory(new ClientMemory);
  memory->reservation_ = budget.Reserve(size);
  if (memory->reservation_ == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("the memory has ", size, " bytes; --max-shm-bytes is ",
                                                     budget.limit(), ", of which ", budget.used(), " are in use"));
  }
  size_t room = size + kShmAlignment;
  void* start = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the memory");
  memory->address_range_ = {static_cast<std::byte*>(start), room};
  std::align(kShmAlignment, size, start, room);
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd, 0) == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, "cannot map the memory");
  }
  memory->bytes_ = {static_cast<std::byte*>(start), size};
  // A driver may refuse any one import, and copying is always right.
  memory->imported_ = engine.Import(memory->bytes_).value_or(nullptr);
  return memory;
}

ClientMemory::~ClientMemory() {
  imported_.reset();
  if (!address_range_.empty()) munmap(address_range_.data(), address_range_.size());
}

absl::StatusOr<std::span<std::byte>> ClientMemory::Resolve(std::string_view field, ShmRegion region,
                                                           uint64_t alignment) const {
  if (region.bytes == 0) return std::span<std::byte>();
  if (region.offset >= kShmDataOffset && region.offset % alignment == 0 && region.offset <= bytes_.size() &&
      region.bytes <= bytes_.size() - region.offset) {
    return bytes_.subspan(region.offset, region.bytes);
  }
  return absl::InvalidArgumentError(absl::StrCat("the ", field, " region has ", region.bytes, " bytes at offset ",
                                                 region.offset, "; expected it to lie between ", kShmDataOffset,
                                                 " and ", bytes_.size(), ", at a multiple of ", alignment));
}

}  // namespace quern
