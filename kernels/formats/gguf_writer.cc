#include "kernels/formats/gguf_writer.h"

#include <cerrno>
#include <fstream>
#include <utility>

#include "kernels/formats/element.h"
#include "kernels/formats/gguf_part.h"

namespace quern {
namespace {

template <typename Number>
void Put(std::string& out, Number value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void PutString(std::string& out, std::string_view text) {
  Put<uint64_t>(out, text.size());
  out.append(text);
}

uint64_t PaddingAfter(uint64_t bytes) { return -bytes % kGgufDefaultAlignment; }

}  // namespace

void GgufWriter::AddString(std::string_view key, std::string_view value) {
  ++key_count_;
  PutString(keys_, key);
  Put(keys_, static_cast<uint32_t>(GgufValue::kString));
  PutString(keys_, value);
}

void GgufWriter::AddU32(std::string_view key, uint32_t value) {
  ++key_count_;
  PutString(keys_, key);
  Put(keys_, static_cast<uint32_t>(GgufValue::kU32));
  Put(keys_, value);
}

void GgufWriter::AddTensor(std::string_view name, WeightType type, const std::vector<uint64_t>& shape,
                           std::vector<std::byte> bytes) {
  PutString(directory_, name);
  Put(directory_, static_cast<uint32_t>(shape.size()));
  for (size_t i = shape.size(); i > 0; --i) Put(directory_, shape[i - 1]);
  Put(directory_, static_cast<uint32_t>(type));
  Put(directory_, data_bytes_);
  data_bytes_ += bytes.size() + PaddingAfter(bytes.size());
  data_.push_back(std::move(bytes));
}

void GgufWriter::AddFloats(std::string_view name, const std::vector<uint64_t>& shape, std::span<const float> values) {
  AddTensor(name, WeightType::kF32, shape, FromFloats(ElementType::kF32, values));
}

absl::Status GgufWriter::Write(const std::filesystem::path& path) const {
  std::string header(kGgufMagic);
  Put<uint32_t>(header, 3);
  Put<uint64_t>(header, data_.size());
  Put(header, key_count_);
  header += keys_ + directory_;

  std::ofstream file(path, std::ios::binary);
  const auto write_padded = [&](const auto& bytes) {
    file.write(reinterpret_cast<const char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
    file << std::string(PaddingAfter(bytes.size()), '\0');
  };
  write_padded(header);
  for (const std::vector<std::byte>& bytes : data_) write_padded(bytes);
  file.close();
  return file ? absl::OkStatus() : InFile(path, absl::ErrnoToStatus(errno, "cannot write it"));
}

}  // namespace quern
