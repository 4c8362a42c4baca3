#include "tests/support/server_process.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "tests/support/eventually.h"

namespace quern {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

// The word after `label`, or nothing.
std::string After(std::string_view text, std::string_view label) {
  const size_t found = text.find(label);
  if (found == std::string_view::npos) return "";
  text.remove_prefix(found + label.size());
  return std::string(text.substr(0, text.find_first_of(",\n")));
}

}  // namespace

std::string TestDevice() {
  const char* device = std::getenv("QUERN_TEST_DEVICE");
  return device == nullptr ? "cpu" : device;
}

double ScrapeMetric(const std::string& address, std::string_view series) {
  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in server{.sin_family = AF_INET,
                           .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                           .sin_addr = {htonl(INADDR_LOOPBACK)}};
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.0\r\n\r\n";
  std::string page;
  if (connect(connection, reinterpret_cast<const sockaddr*>(&server), sizeof(server)) == 0 &&
      send(connection, kRequest.data(), kRequest.size(), MSG_NOSIGNAL) > 0) {
    std::array<char, 4096> buffer{};
    for (ssize_t bytes = 0; (bytes = read(connection, buffer.data(), buffer.size())) > 0;) {
      page.append(buffer.data(), bytes);
    }
  }
  close(connection);
  const std::string value = After(page, absl::StrCat("\n", series, " "));
  return value.empty() ? NAN : std::stod(value);
}

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Start(const std::vector<std::string>& arguments) {
  auto server = std::make_unique<ServerProcess>(arguments);
  Eventually([&] {
    const std::string output = server->Output();
    server->address_ = After(output, "ready on ");
    server->metrics_address_ = After(output, "metrics on ");
    return !server->address_.empty() || server->Exited();
  });
  if (!server->address_.empty()) return server;
  const int exit_status = server->Stop();
  return absl::UnavailableError(absl::StrCat("exit status ", exit_status, ": ", server->Output()));
}

ServerProcess::ServerProcess(const std::vector<std::string>& arguments) {
  std::vector<std::string> environment = {"QUERN_DEVICE=" + TestDevice(), "QUERN_LISTEN=127.0.0.1:0",
                                          "QUERN_METRICS_LISTEN=127.0.0.1:0", "QUERN_SHM_SOCKET=" + shm_socket()};
  for (char** variable = environ; *variable != nullptr; ++variable) environment.emplace_back(*variable);
  std::vector<std::string> command = {SiblingProgram("quern-server")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(environment);
  const int output = open((folder_ / "output").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

  // Unlike fork, this runs none of gRPC's fork handlers.
  pid_ = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // A test that crashes leaves no server behind.
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  PCHECK(pid_ > 0) << "cannot start " << command[0];
  close(output);
}

ServerProcess::~ServerProcess() {
  if (exit_status_) return;
  EXPECT_EQ(Stop(), 0) << Output();
}

int ServerProcess::Wait() {
  while (!Eventually([&] { return Exited(); })) kill(pid_, SIGKILL);
  return *exit_status_;
}

int ServerProcess::Stop() {
  if (!Exited()) kill(pid_, SIGTERM);
  return Wait();
}

bool ServerProcess::Exited() {
  if (int status = 0; !exit_status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_status_.has_value();
}

}  // namespace quern
