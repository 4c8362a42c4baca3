#include "client/cli/npy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <limits>

#include "absl/strings/str_cat.h"
#include "tests/support/files.h"

namespace quern {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::string_literals;

template <typename T>
std::string Bytes(std::initializer_list<T> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T)};
}

std::string WithHeader(const std::string& header, const std::string& data, char version = 1) {
  return "\x93NUMPY"s + version + '\0' +
         Bytes<uint32_t>({static_cast<uint32_t>(header.size())}).substr(0, version == 1 ? 2 : 4) + header + data;
}

std::string Npy(const std::string& dtype, const std::string& shape, const std::string& data, bool fortran = false,
                char version = 1) {
  return WithHeader(absl::StrCat("{'descr': '", dtype, "', 'fortran_order': ", fortran ? "True" : "False",
                                 ", 'shape': ", shape, ", }   \n"),
                    data, version);
}

std::vector<float> Floats(const std::string& contents) { return ParseNpy<float>(contents).value().values; }

template <typename T = float>
std::string Refusal(const std::string& contents) {
  const absl::Status status = ParseNpy<T>(contents).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  return std::string(status.message());
}

TEST(Npy, ReadsEveryHeaderVersion) {
  for (const char version : {1, 2, 3}) {
    EXPECT_THAT(Floats(Npy("<f4", "(2,)", Bytes({1.5f, -2.f}), false, version)), ElementsAre(1.5, -2));
  }
  EXPECT_THAT(Floats(WithHeader(R"({"shape":(1L,2L),"fortran_order":False,"descr":"<f4"})", Bytes({3.f, 4.f}))),
              ElementsAre(3, 4));
}

TEST(Npy, ConvertsWidthsAndByteOrders) {
  EXPECT_THAT(Floats(Npy("<f8", "(2,)", Bytes({0.1, -3.0}))), ElementsAre(0.1f, -3));
  EXPECT_THAT(Floats(Npy("<f2", "(2,)", Bytes<uint16_t>({0x3e00, 0xc000}))), ElementsAre(1.5, -2));
  EXPECT_THAT(Floats(Npy(">f4", "(1,)", "\x3f\xc0\0\0"s)), ElementsAre(1.5));
  EXPECT_THAT(Floats(Npy("|i1", "(2,)", "\xff\x07")), ElementsAre(-1, 7));
  EXPECT_THAT(ParseNpy<int32_t>(Npy("<i8", "(2,)", Bytes<int64_t>({-1, 70000})))->values, ElementsAre(-1, 70000));
  EXPECT_THAT(ParseNpy<int32_t>(Npy(">i2", "(1,)", "\x01\x02"))->values, ElementsAre(258));
}

TEST(Npy, ReordersFortranArrays) {
  const auto array =
      ParseNpy<int32_t>(Npy("<i4", "(2, 3, 2)", Bytes({0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11}), /*fortran=*/true));
  EXPECT_THAT(array->shape, ElementsAre(2, 3, 2));
  EXPECT_THAT(array->values, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
}

TEST(Npy, ReadsScalarsAndEmptyArrays) {
  EXPECT_THAT(Floats(Npy("<f4", "()", Bytes({7.f}))), ElementsAre(7));
  EXPECT_THAT(ParseNpy<float>(Npy("<f4", "(0, 256)", ""))->shape, ElementsAre(0, 256));
}

TEST(Npy, RefusesValuesThatWouldChange) {
  EXPECT_THAT(Refusal<int32_t>(Npy("<i8", "(2,)", Bytes<int64_t>({0, int64_t{1} << 32}))),
              HasSubstr("element 1 is 4294967296"));
  EXPECT_THAT(Refusal(Npy("<f8", "(1,)", Bytes({1e300}))), HasSubstr("float32 cannot hold"));
  EXPECT_THAT(Refusal<int32_t>(Npy("<f4", "(1,)", Bytes({1.f}))), HasSubstr("'<f4'; expected integers"));
  EXPECT_THAT(Floats(Npy("<f8", "(1,)", Bytes({std::numeric_limits<double>::infinity()}))),
              ElementsAre(std::numeric_limits<float>::infinity()));
}

TEST(Npy, NamesWhatIsWrongWithAFile) {
  EXPECT_THAT(Refusal("1.0,2.0\n"), HasSubstr("not a .npy file"));
  EXPECT_THAT(Refusal("PK\x03\x04"), HasSubstr(".npz"));
  EXPECT_THAT(Refusal(Npy("<f4", "(1,)", "abcd", false, 4)), HasSubstr("version is 4"));
  EXPECT_THAT(Refusal(Npy("<c8", "(1,)", "abcdefgh")), HasSubstr("'<c8'"));
  EXPECT_THAT(Refusal(Npy("<f4", "(-1,)", "")), HasSubstr("damaged"));
  EXPECT_THAT(Refusal(Npy("<f4", "(4294967296, 4294967296)", "")), HasSubstr("truncated"));
  EXPECT_THAT(Refusal(WithHeader("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}", "abcd")),
              HasSubstr("records"));
  EXPECT_THAT(ReadNpy<float>("absent.npy").status().message(), HasSubstr("absent.npy: No such file"));
}

TEST(Npy, RefusesEveryTruncation) {
  const std::string whole = Npy("<f4", "(2, 1)", Bytes({1.f, 2.f}));
  for (size_t size = 0; size < whole.size(); ++size) EXPECT_FALSE(ParseNpy<float>(whole.substr(0, size)).ok()) << size;
}

TEST(Npy, WritesTheBytesThatNumpyDoes) {
  const TempFolder folder;
  const std::string path = folder / "x.npy";
  ASSERT_TRUE(WriteNpy(path, std::vector<uint64_t>{2}, std::vector<float>{1, 2}).ok());
  EXPECT_EQ(ReadFile(path),
            WithHeader("{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }" + std::string(60, ' ') + "\n",
                       Bytes({1.f, 2.f})));
  EXPECT_THAT(ReadNpy<float>(path)->values, ElementsAre(1, 2));
  EXPECT_THAT(WriteNpy(folder / "absent/y.npy", {}, std::vector<float>{1}).message(), HasSubstr("y.npy: No such file"));
}

}  // namespace
}  // namespace quern
