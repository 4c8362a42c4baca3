#include "kernels/formats/gguf_part.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace quern {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename... Pieces>
absl::Status Malformed(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

absl::Status CutShort(std::string_view what, uint64_t size) {
  return absl::DataLossError(absl::StrCat("the file ends at byte ", size, ", before the end of ", what,
                                          "; it is truncated or still downloading"));
}

// Reads a header front to back through a small buffer.
class Cursor {
 public:
  explicit Cursor(const GgufPart& file) : file_(file) {}

  uint64_t position() const { return position_; }

  absl::Status Skip(uint64_t count, uint64_t bytes_each = 1) {
    if (count > (file_.size() - position_) / bytes_each) return CutShort("its header", file_.size());
    position_ += count * bytes_each;
    return absl::OkStatus();
  }

  // At most kBufferBytes, valid until the next call.
  absl::StatusOr<std::string_view> Take(uint64_t bytes) {
    const uint64_t start = position_;
    ABSL_RETURN_IF_ERROR(Skip(bytes));
    if (position_ > buffer_start_ + buffer_.size()) {
      buffer_start_ = start;
      buffer_.resize(std::min(kBufferBytes, file_.size() - start));
      ABSL_RETURN_IF_ERROR(file_.Read(start, std::as_writable_bytes(std::span(buffer_))));
    }
    return std::string_view(buffer_).substr(start - buffer_start_, bytes);
  }

  absl::StatusOr<uint64_t> Unsigned(size_t bytes) {
    ABSL_ASSIGN_OR_RETURN(const std::string_view raw, Take(bytes));
    uint64_t value = 0;
    std::memcpy(&value, raw.data(), raw.size());
    return value;
  }

  absl::StatusOr<std::string> Name(std::string_view what) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, Unsigned(8));
    if (bytes > kMaxGgufNameBytes) return Malformed(what, " has ", bytes, " bytes; the limit is ", kMaxGgufNameBytes);
    ABSL_ASSIGN_OR_RETURN(const std::string_view text, Take(bytes));
    return std::string(text);
  }

 private:
  static constexpr uint64_t kBufferBytes = 64 << 10;

  const GgufPart& file_;
  uint64_t position_ = 0;
  uint64_t buffer_start_ = 0;
  std::string buffer_;
};

// By GgufValue; 0 for strings and arrays.
constexpr auto kValueBytes = std::to_array<size_t>({1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8});

absl::StatusOr<GgufValue> ReadValueType(Cursor& cursor, std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t type, cursor.Unsigned(4));
  if (type >= kValueBytes.size()) return Malformed("key ", Quoted(key), " has the unknown value type ", type);
  return static_cast<GgufValue>(type);
}

absl::Status SkipValue(Cursor& cursor, std::string_view key, GgufValue type) {
  uint64_t count = 1;
  if (type == GgufValue::kArray) {
    ABSL_ASSIGN_OR_RETURN(type, ReadValueType(cursor, key));
    if (type == GgufValue::kArray) return Malformed("key ", Quoted(key), " is an array of arrays");
    ABSL_ASSIGN_OR_RETURN(count, cursor.Unsigned(8));
  }
  if (type != GgufValue::kString) return cursor.Skip(count, kValueBytes[static_cast<size_t>(type)]);
  for (; count > 0; --count) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes, cursor.Unsigned(8));
    ABSL_RETURN_IF_ERROR(cursor.Skip(bytes));
  }
  return absl::OkStatus();
}

uint64_t* IntegerField(GgufHeader& header, std::string_view key) {
  if (key == "general.alignment") return &header.alignment;
  if (key == "split.no") return &header.split_number;
  if (key == "split.count") return &header.split_count;
  if (key == "split.tensors.count") return &header.split_tensors;
  return nullptr;
}

absl::Status ReadKeys(Cursor& cursor, uint64_t count, GgufHeader& header) {
  std::set<std::string> seen;
  for (; count > 0; --count) {
    ABSL_ASSIGN_OR_RETURN(const std::string key, cursor.Name("a key"));
    if (key.empty()) return Malformed("a key is empty");
    if (!seen.insert(key).second) return Malformed("key ", Quoted(key), " appears twice");
    ABSL_ASSIGN_OR_RETURN(const GgufValue type, ReadValueType(cursor, key));
    if (uint64_t* field = IntegerField(header, key)) {
      if (type > GgufValue::kI32 && type != GgufValue::kU64 && type != GgufValue::kI64) {
        return Malformed("key ", key, " is not an integer");
      }
      ABSL_ASSIGN_OR_RETURN(*field, cursor.Unsigned(kValueBytes[static_cast<size_t>(type)]));
    } else if (key == "general.architecture" && type == GgufValue::kString) {
      ABSL_ASSIGN_OR_RETURN(header.architecture, cursor.Name(key));
    } else {
      ABSL_RETURN_IF_ERROR(SkipValue(cursor, key, type));
    }
  }
  if (!std::has_single_bit(header.alignment) || header.alignment > UINT32_MAX) {
    return Malformed("general.alignment is ", header.alignment, "; expected a 32-bit power of two");
  }
  return absl::OkStatus();
}

struct Block {
  uint64_t elements;
  uint64_t bytes;
};

std::optional<Block> BlockOf(const GgufTensor& tensor) {
  if (const auto type = tensor.type()) return Block{Info(*type).block_elements, Info(*type).block_bytes};
  // Q8_K, I8, I16, I32, I64 and F64: valid in a file, but not weights.
  constexpr auto kOthers = std::to_array<std::pair<uint32_t, Block>>(
      {{15, {256, 292}}, {24, {1, 1}}, {25, {1, 2}}, {kGgufInt32, {1, 4}}, {27, {1, 8}}, {28, {1, 8}}});
  for (const auto& [id, block] : kOthers) {
    if (id == tensor.type_id) return block;
  }
  return std::nullopt;
}

absl::StatusOr<uint64_t> TensorBytes(const GgufTensor& tensor) {
  const std::optional<Block> block = BlockOf(tensor);
  if (!block) return Malformed("tensor ", Quoted(tensor.name), " has the unknown or retired type ", tensor.type_id);
  const uint64_t columns = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (columns % block->elements != 0) {
    return Malformed("tensor ", Quoted(tensor.name), " has rows of ", columns,
                     " elements; its type needs a multiple of ", block->elements);
  }
  uint64_t bytes = 0;
  bool overflow = __builtin_mul_overflow(columns / block->elements, block->bytes, &bytes);
  for (size_t i = 0; i + 1 < tensor.shape.size(); ++i)
    overflow |= __builtin_mul_overflow(bytes, tensor.shape[i], &bytes);
  if (overflow) return Malformed("tensor ", Quoted(tensor.name), " has the impossible shape ", ShapeText(tensor.shape));
  return bytes;
}

absl::StatusOr<GgufTensor> ReadTensor(Cursor& cursor) {
  GgufTensor tensor;
  ABSL_ASSIGN_OR_RETURN(tensor.name, cursor.Name("a tensor's name"));
  ABSL_ASSIGN_OR_RETURN(const uint64_t rank, cursor.Unsigned(4));
  if (rank > 4) return Malformed("tensor ", Quoted(tensor.name), " has ", rank, " dimensions; the limit is 4");
  tensor.shape.resize(rank);
  for (size_t i = rank; i > 0; --i) {
    ABSL_ASSIGN_OR_RETURN(tensor.shape[i - 1], cursor.Unsigned(8));
  }
  ABSL_ASSIGN_OR_RETURN(tensor.type_id, cursor.Unsigned(4));
  ABSL_ASSIGN_OR_RETURN(tensor.offset, cursor.Unsigned(8));
  ABSL_ASSIGN_OR_RETURN(tensor.bytes, TensorBytes(tensor));
  return tensor;
}

// Makes offsets count from the file's start. Gaps and any order are allowed, as GGUF's specification allows them.
absl::Status PlaceTensors(GgufHeader& header, uint64_t header_bytes, uint64_t file_bytes) {
  const uint64_t data_start = (header_bytes + header.alignment - 1) / header.alignment * header.alignment;
  const uint64_t data_bytes = file_bytes - std::min(file_bytes, data_start);
  std::vector<const GgufTensor*> by_offset;
  for (GgufTensor& tensor : header.tensors) {
    if (tensor.offset % header.alignment != 0) {
      return Malformed("tensor ", Quoted(tensor.name), " is at offset ", tensor.offset,
                       ", which is not a multiple of the alignment ", header.alignment);
    }
    if (tensor.offset > data_bytes || tensor.bytes > data_bytes - tensor.offset) {
      return CutShort("tensor " + Quoted(tensor.name), file_bytes);
    }
    tensor.offset += data_start;
    if (tensor.bytes > 0) by_offset.push_back(&tensor);
  }
  std::ranges::sort(by_offset, {}, &GgufTensor::offset);
  const auto overlap = std::ranges::adjacent_find(
      by_offset, [](const GgufTensor* a, const GgufTensor* b) { return a->offset + a->bytes > b->offset; });
  if (overlap == by_offset.end()) return absl::OkStatus();
  return Malformed("tensors ", Quoted(overlap[0]->name), " and ", Quoted(overlap[1]->name), " overlap");
}

}  // namespace

absl::StatusOr<std::unique_ptr<GgufPart>> GgufPart::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return InFile(path, absl::ErrnoToStatus(errno, "cannot open it"));
  std::unique_ptr<GgufPart> part(new GgufPart(path, descriptor));
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) return InFile(path, Malformed("not a regular file"));
  part->size_ = facts.st_size;
  return part;
}

GgufPart::~GgufPart() { close(descriptor_); }

absl::StatusOr<GgufHeader> GgufPart::ReadHeader() const {
  Cursor cursor(*this);
  ABSL_ASSIGN_OR_RETURN(const std::string_view magic, cursor.Take(kGgufMagic.size()));
  if (magic != kGgufMagic) return Malformed("not a GGUF file: it starts with \"", absl::CHexEscape(magic), "\"");
  ABSL_ASSIGN_OR_RETURN(const uint64_t version, cursor.Unsigned(4));
  if (version != 0 && version % (1 << 16) == 0)
    return Malformed("its byte order is big-endian; expected little-endian");
  if (version != 2 && version != 3) return Malformed("its GGUF version is ", version, "; expected 2 or 3");
  ABSL_ASSIGN_OR_RETURN(const uint64_t tensors, cursor.Unsigned(8));
  ABSL_ASSIGN_OR_RETURN(const uint64_t keys, cursor.Unsigned(8));
  if (tensors > kMaxGgufTensors) return Malformed("it has ", tensors, " tensors; the limit is ", kMaxGgufTensors);
  if (keys > kMaxGgufKeys) return Malformed("it has ", keys, " keys; the limit is ", kMaxGgufKeys);

  GgufHeader header;
  ABSL_RETURN_IF_ERROR(ReadKeys(cursor, keys, header));
  while (header.tensors.size() < tensors) {
    ABSL_ASSIGN_OR_RETURN(header.tensors.emplace_back(), ReadTensor(cursor));
  }
  ABSL_RETURN_IF_ERROR(PlaceTensors(header, cursor.position(), size_));
  return header;
}

absl::Status GgufPart::Read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read byte ", offset));
    if (count == 0) return absl::DataLossError(absl::StrCat("it was truncated while being read, before byte ", offset));
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status InFile(const std::filesystem::path& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(absl::Utf8SafeCHexEscape(path.native()), ": ", status.message())};
}

}  // namespace quern
