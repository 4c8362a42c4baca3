// Where tests find their data and programs, and where they may write.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace quern {

// A file in QUERN_TEST_DATA, or else in the tests/data of the archive or the source tree that this program came from.
std::filesystem::path TestData(std::string_view name);

// A program that lies beside this one.
std::filesystem::path SiblingProgram(std::string_view name);

std::string ReadFile(const std::filesystem::path& path);
void WriteFile(const std::filesystem::path& path, std::string_view contents);

// A new folder, removed with its contents by the destructor.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace quern
