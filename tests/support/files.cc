#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "absl/log/check.h"

namespace quern {

std::filesystem::path TestData(std::string_view name) {
  if (const char* folder = std::getenv("QUERN_TEST_DATA")) return std::filesystem::path(folder) / name;
  const std::filesystem::path packaged = SiblingProgram("../tests/data");
  return (std::filesystem::exists(packaged) ? packaged : QUERN_SOURCE_TEST_DATA) / name;
}

std::filesystem::path SiblingProgram(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

std::string ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  CHECK(file) << "cannot read " << path;
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

void WriteFile(const std::filesystem::path& path, std::string_view contents) {
  CHECK(std::ofstream(path, std::ios::binary) << contents << std::flush) << "cannot write " << path;
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "quern-test-XXXXXX";
  PCHECK(mkdtemp(pattern.data()) != nullptr) << "cannot create " << pattern;
  path_ = pattern;
}

TempFolder::~TempFolder() { std::filesystem::remove_all(path_); }

}  // namespace quern
