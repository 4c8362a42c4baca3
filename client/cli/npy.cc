#include "client/cli/npy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace quern {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxRank = 64;  // NumPy's own limit.

using File = std::unique_ptr<FILE, decltype([](FILE* file) { std::fclose(file); })>;

struct Header {
  std::string_view dtype;  // Such as "<f4": byte order, kind and size.
  bool fortran_order = false;
  std::vector<uint64_t> shape;
};

// Reads the Python dictionary literal that describes the array.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : whole_(text), rest_(text) {}

  absl::StatusOr<Header> Parse() {
    std::optional<std::string_view> dtype;
    std::optional<bool> fortran_order;
    std::optional<std::vector<uint64_t>> shape;
    if (!Take("{")) return Damaged();
    while (!Take("}")) {
      const std::optional<std::string_view> key = String();
      if (!Take(":")) return Damaged();
      if (key == "descr" && Take("[")) return absl::InvalidArgumentError("it holds records, not plain numbers");
      const bool understood = (key == "descr" && (dtype = String())) ||
                              (key == "fortran_order" && (fortran_order = Boolean())) ||
                              (key == "shape" && (shape = Tuple()));
      if (!understood) return Damaged();
      Take(",");
    }
    if (!dtype || !fortran_order || !shape) return Damaged();
    return Header{*dtype, *fortran_order, *std::move(shape)};
  }

 private:
  bool Take(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<std::string_view> String() {
    const size_t end = Take("'") ? rest_.find('\'') : Take("\"") ? rest_.find('"') : std::string_view::npos;
    if (end == std::string_view::npos) return std::nullopt;
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::optional<bool> Boolean() {
    if (Take("True")) return true;
    if (Take("False")) return false;
    return std::nullopt;
  }

  std::optional<std::vector<uint64_t>> Tuple() {
    if (!Take("(")) return std::nullopt;
    std::vector<uint64_t> numbers;
    while (!Take(")")) {
      const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789"));
      if (numbers.size() == kMaxRank || !absl::SimpleAtoi(digits, &numbers.emplace_back())) return std::nullopt;
      rest_.remove_prefix(digits.size());
      Take("L");  // Python 2 marks long integers.
      Take(",");
    }
    return numbers;
  }

  absl::Status Damaged() const {
    return absl::InvalidArgumentError(
        absl::StrCat("its header is damaged: ", absl::CHexEscape(absl::StripAsciiWhitespace(whole_).substr(0, 200))));
  }

  std::string_view whole_;
  std::string_view rest_;
};

// Leaves `contents` at the first element.
absl::StatusOr<Header> TakeHeader(std::string_view& contents) {
  if (contents.starts_with("PK")) {
    return absl::InvalidArgumentError("it is a zip archive, such as .npz or .pt; write one array with numpy.save");
  }
  if (!absl::ConsumePrefix(&contents, kMagic)) return absl::InvalidArgumentError("it is not a .npy file");
  absl::Status truncated = absl::InvalidArgumentError("it ends inside its header");
  if (contents.size() < 2) return truncated;
  const int version = static_cast<uint8_t>(contents[0]);
  if (version < 1 || version > 3) {
    return absl::InvalidArgumentError(absl::StrCat("its format version is ", version, "; 1, 2 and 3 are known"));
  }
  const size_t start = version == 1 ? 4 : 6;
  if (contents.size() < start) return truncated;
  uint32_t length = 0;
  std::memcpy(&length, &contents[2], start - 2);
  if (contents.size() - start < length) return truncated;
  const std::string_view text = contents.substr(start, length);
  contents.remove_prefix(start + length);
  return HeaderParser(text).Parse();
}

absl::StatusOr<size_t> CountElements(const Header& header, size_t element_bytes, size_t data_bytes) {
  if (std::ranges::count(header.shape, 0) > 0) return 0;
  size_t bytes = element_bytes;
  bool overflow = false;
  for (const uint64_t extent : header.shape) overflow |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (overflow || bytes > data_bytes) {
    return absl::InvalidArgumentError(absl::StrFormat("it is truncated: %d bytes of data are too few for %s [%s]",
                                                      data_bytes, header.dtype, absl::StrJoin(header.shape, ",")));
  }
  return bytes / element_bytes;
}

// Visits an array in row-major order, giving the place of each element in its column-major file.
class ColumnMajorWalk {
 public:
  explicit ColumnMajorWalk(std::span<const uint64_t> shape) {
    size_t stride = 1;
    for (const uint64_t extent : shape) {
      axes_.insert(axes_.begin(), Axis{extent, stride});
      stride *= extent;
    }
  }

  size_t Next() {
    const size_t current = place_;
    for (Axis& axis : axes_) {
      place_ += axis.stride;
      if (++axis.index < axis.extent) break;
      place_ -= axis.stride * std::exchange(axis.index, 0);
    }
    return current;
  }

 private:
  struct Axis {
    size_t extent;
    size_t stride;
    size_t index = 0;
  };
  std::vector<Axis> axes_;  // The last comes first.
  size_t place_ = 0;
};

template <typename T, typename Stored>
bool Fits(Stored value) {
  if constexpr (std::is_integral_v<T>) return std::in_range<T>(value);
  return !std::isinf(static_cast<float>(value)) || std::isinf(static_cast<double>(value));
}

template <typename T, typename Stored>
absl::StatusOr<NpyArray<T>> Convert(const Header& header, std::string_view data) {
  ABSL_ASSIGN_OR_RETURN(const size_t count, CountElements(header, sizeof(Stored), data.size()));
  NpyArray<T> array{header.shape, std::vector<T>(count)};
  ColumnMajorWalk walk(header.shape);
  const bool big_endian = header.dtype[0] == '>';
  for (size_t i = 0; i < count; ++i) {
    std::array<char, sizeof(Stored)> bytes;
    std::memcpy(bytes.data(), &data[(header.fortran_order ? walk.Next() : i) * sizeof(Stored)], sizeof(Stored));
    if (big_endian) std::ranges::reverse(bytes);
    const auto value = std::bit_cast<Stored>(bytes);
    if (!Fits<T>(value)) {
      return absl::InvalidArgumentError(absl::StrFormat("element %d is %.12g, which %s cannot hold", i,
                                                        static_cast<double>(value),
                                                        std::is_integral_v<T> ? "int32" : "float32"));
    }
    array.values[i] = static_cast<T>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
  return array;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) return absl::ErrnoToStatus(errno, path);
  std::string contents;
  std::array<char, 1 << 16> block;
  while (!std::feof(file.get())) {
    contents.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get())) return absl::ErrnoToStatus(errno, path);
    if (!contents.starts_with(kMagic)) break;  // The wrong file may be a model of many gigabytes.
  }
  return contents;
}

}  // namespace

template <typename T>
absl::StatusOr<NpyArray<T>> ParseNpy(std::string_view contents) {
  ABSL_ASSIGN_OR_RETURN(const Header header, TakeHeader(contents));
  const std::string_view kind = header.dtype.find_first_of("<>|=") == 0 ? header.dtype.substr(1) : header.dtype;
  if (kind == "i1") return Convert<T, int8_t>(header, contents);
  if (kind == "i2") return Convert<T, int16_t>(header, contents);
  if (kind == "i4") return Convert<T, int32_t>(header, contents);
  if (kind == "i8") return Convert<T, int64_t>(header, contents);
  if (kind == "u1") return Convert<T, uint8_t>(header, contents);
  if (kind == "u2") return Convert<T, uint16_t>(header, contents);
  if (kind == "u4") return Convert<T, uint32_t>(header, contents);
  if (kind == "u8") return Convert<T, uint64_t>(header, contents);
  if constexpr (!std::is_integral_v<T>) {
    if (kind == "f2") return Convert<T, _Float16>(header, contents);
    if (kind == "f4") return Convert<T, float>(header, contents);
    if (kind == "f8") return Convert<T, double>(header, contents);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("its dtype is '%s'; expected %s", absl::CHexEscape(header.dtype.substr(0, 40)),
                      std::is_integral_v<T> ? "integers" : "float16, float32, float64 or integers"));
}

template <typename T>
absl::StatusOr<NpyArray<T>> ReadNpy(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string contents, ReadFile(path));
  absl::StatusOr<NpyArray<T>> array = ParseNpy<T>(contents);
  if (!array.ok()) return absl::InvalidArgumentError(absl::StrCat(path, ": ", array.status().message()));
  return array;
}

template absl::StatusOr<NpyArray<float>> ParseNpy(std::string_view);
template absl::StatusOr<NpyArray<int32_t>> ParseNpy(std::string_view);
template absl::StatusOr<NpyArray<float>> ReadNpy(const std::string&);
template absl::StatusOr<NpyArray<int32_t>> ReadNpy(const std::string&);

absl::Status WriteNpy(const std::string& path, std::span<const uint64_t> shape, std::span<const float> values) {
  constexpr size_t kPreambleBytes = kMagic.size() + 4;
  constexpr size_t kDataAlignment = 64;
  std::string text = absl::StrFormat("{'descr': '<f4', 'fortran_order': False, 'shape': (%s%s), }",
                                     absl::StrJoin(shape, ", "), shape.size() == 1 ? "," : "");
  text.append(kDataAlignment - 1 - (kPreambleBytes + text.size()) % kDataAlignment, ' ').push_back('\n');
  std::string header(kMagic);
  header += {1, 0, static_cast<char>(text.size() % 256), static_cast<char>(text.size() / 256)};
  header += text;

  const File file(std::fopen(path.c_str(), "wb"));
  const bool written =
      file && std::fwrite(header.data(), 1, header.size(), file.get()) == header.size() &&
      (values.empty() || std::fwrite(values.data(), sizeof(float), values.size(), file.get()) == values.size()) &&
      std::fflush(file.get()) == 0;
  return written ? absl::OkStatus() : absl::ErrnoToStatus(errno, path);
}

}  // namespace quern
