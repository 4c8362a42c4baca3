#include "kernels/formats/gguf.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/element.h"
#include "kernels/formats/gguf_part.h"

namespace quern {
namespace {

struct OpenPart {
  std::shared_ptr<const GgufPart> file;
  GgufHeader header;
};

absl::StatusOr<OpenPart> OpenOne(const std::filesystem::path& path, const GgufModel::PathCheck& check) {
  if (check) {
    ABSL_RETURN_IF_ERROR(check(path));
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const GgufPart> file, GgufPart::Open(path));
  absl::StatusOr<GgufHeader> header = file->ReadHeader();
  ABSL_RETURN_IF_ERROR(InFile(path, header.status()));
  return OpenPart{std::move(file), *std::move(header)};
}

std::string PartSuffix(uint64_t number, uint64_t count) { return absl::StrFormat("-%05d-of-%05d", number + 1, count); }

absl::Status Mismatch(const std::filesystem::path& path, std::string_view cause) {
  return InFile(path, absl::InvalidArgumentError(cause));
}

}  // namespace

absl::StatusOr<GgufModel> GgufModel::Open(const std::filesystem::path& path, const PathCheck& check) {
  ABSL_ASSIGN_OR_RETURN(const OpenPart given, OpenOne(path, check));
  const uint64_t count = std::max<uint64_t>(given.header.split_count, 1);
  const std::string suffix = PartSuffix(given.header.split_number, count);

  GgufModel model;
  model.name_ = path.stem();
  if (model.name_.ends_with(suffix)) {
    model.name_.resize(model.name_.size() - suffix.size());
  } else if (count > 1) {
    return Mismatch(path, absl::StrCat("it is part of a split model, so its name must end in ", suffix, ".gguf"));
  }

  for (uint64_t number = 0; number < count; ++number) {
    OpenPart part = count == 1 ? given : OpenPart{};
    if (count > 1) {
      const auto sibling = path.parent_path() / (model.name_ + PartSuffix(number, count) + path.extension().native());
      ABSL_ASSIGN_OR_RETURN(part, OpenOne(sibling, check));
      if (part.header.split_number != number || part.header.split_count != count) {
        return Mismatch(sibling, absl::StrCat("its header says that it is part ", part.header.split_number + 1, " of ",
                                              part.header.split_count));
      }
    }
    if (number == 0) model.architecture_ = part.header.architecture;
    for (GgufTensor& tensor : part.header.tensors) {
      if (!model.index_by_name_.emplace(tensor.name, model.tensors_.size()).second) {
        return Mismatch(part.file->path(), absl::StrCat("tensor ", Quoted(tensor.name), " appears twice in the model"));
      }
      tensor.part = number;
      model.tensors_.push_back(std::move(tensor));
    }
    if (model.tensors_.size() > kMaxGgufTensors) {
      return Mismatch(path, absl::StrCat("its parts have more than ", kMaxGgufTensors, " tensors, the limit"));
    }
    model.parts_.push_back(std::move(part.file));
  }
  if (count > 1 && given.header.split_tensors != model.tensors_.size()) {
    return Mismatch(path, absl::StrCat("split.tensors.count is ", given.header.split_tensors, ", but the parts have ",
                                       model.tensors_.size(), " tensors"));
  }
  return model;
}

const GgufTensor* GgufModel::Find(std::string_view name) const {
  const auto found = index_by_name_.find(name);
  return found == index_by_name_.end() ? nullptr : &tensors_[found->second];
}

const std::filesystem::path& GgufModel::PathOf(const GgufTensor& tensor) const { return parts_[tensor.part]->path(); }

absl::Status GgufModel::Read(const GgufTensor& tensor, uint64_t offset, std::span<std::byte> bytes) const {
  return InFile(PathOf(tensor), parts_[tensor.part]->Read(tensor.offset + offset, bytes));
}

absl::StatusOr<std::vector<std::byte>> GgufModel::ReadAll(const GgufTensor& tensor) const {
  std::vector<std::byte> bytes(tensor.bytes);
  ABSL_RETURN_IF_ERROR(Read(tensor, 0, bytes));
  return bytes;
}

absl::StatusOr<std::vector<float>> GgufModel::ReadFloats(const GgufTensor& tensor) const {
  const std::optional<WeightType> type = tensor.type();
  if (!type || Info(*type).quantized()) {
    return Mismatch(PathOf(tensor), absl::StrCat("tensor ", Quoted(tensor.name), " is not F32, F16 or BF16"));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, ReadAll(tensor));
  if (type == WeightType::kF32) return ToFloats(ElementType::kF32, bytes);
  return ToFloats(type == WeightType::kF16 ? ElementType::kF16 : ElementType::kBF16, bytes);
}

std::string Quoted(std::string_view text) {
  constexpr size_t kShownBytes = 100;
  size_t shown = std::min(text.size(), kShownBytes);
  // Cutting inside a UTF-8 sequence would make the message invalid as a protobuf string.
  while (shown > 0 && shown < text.size() && (text[shown] & 0xC0) == 0x80) --shown;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, shown)), shown < text.size() ? "...\"" : "\"");
}

std::string ShapeText(std::span<const uint64_t> shape) { return absl::StrCat("[", absl::StrJoin(shape, ", "), "]"); }

}  // namespace quern
