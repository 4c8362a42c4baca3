#include "proto/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "proto/descriptor.h"
#include "tests/server/service_fixture.h"

namespace quern {
namespace {

using enum absl::StatusCode;

constexpr uint64_t kBytes = 16 * kShmAlignment;
constexpr uint64_t kInput = kShmDataOffset + kShmAlignment;
constexpr uint64_t kOutput = kInput + kShmAlignment;

// The client's end, written out so that a test can get any part of it wrong.
class RawSession {
 public:
  explicit RawSession(const std::string& path, uint64_t bytes = kBytes, int seals = F_SEAL_SHRINK, ShmHello hello = {})
      : bytes_(bytes) {
    const Descriptor memfd(memfd_create("test", MFD_ALLOW_SEALING | MFD_CLOEXEC));
    PCHECK(ftruncate(memfd.get(), bytes) == 0 && fcntl(memfd.get(), F_ADD_SEALS, seals) == 0);
    memory_ = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd.get(), 0));
    sockaddr_un address{.sun_family = AF_UNIX};
    path.copy(address.sun_path, sizeof(address.sun_path) - 1);
    PCHECK(connect(socket_.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0);

    iovec data{&hello, sizeof(hello)};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> rights{};
    msghdr packet{.msg_iov = &data, .msg_iovlen = 1, .msg_control = rights.data(), .msg_controllen = rights.size()};
    cmsghdr* header = CMSG_FIRSTHDR(&packet);
    *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int descriptor = memfd.get();
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(descriptor));
    PCHECK(sendmsg(socket_.get(), &packet, 0) > 0);
    std::array<char, 1024> answer{};
    v1::StreamResponse response;
    CHECK(response.ParseFromArray(answer.data(), recv(socket_.get(), answer.data(), answer.size(), 0)));
    welcome = Outcome(response).status();
  }
  ~RawSession() { munmap(memory_, bytes_); }

  // Lays a MulMat out in the memory.
  ShmRequest Place(v1::StreamRequest request) {
    const std::string x(request.mul_mat().x().data());
    request.mutable_mul_mat()->mutable_x()->clear_data();
    const std::string message = request.SerializeAsString();
    message.copy(memory_ + kShmDataOffset, message.size());
    x.copy(memory_ + kInput, x.size());
    return {{kShmDataOffset, message.size()}, {kInput, x.size()}, {kOutput, kBytes - kOutput}};
  }

  void Send(const ShmRequest& request, uint32_t times = 1) {
    for (; times > 0; --times) control().requests.entries[sent_++ % kShmRingEntries] = request;
    Publish(sent_);
  }

  void Publish(uint32_t count) {
    if (control().requests.Publish(count)) send(socket_.get(), "!", 1, MSG_NOSIGNAL);
  }

  // With y's data put back in.
  absl::StatusOr<v1::ComputeResponse> Receive() {
    while (control().replies.PrepareToSleep(received_)) {
      char doorbell = 0;
      if (recv(socket_.get(), &doorbell, 1, 0) <= 0) return absl::AbortedError("the session was closed");
    }
    const ShmReply& reply = control().replies.entries[received_++ % kShmRingEntries];
    v1::StreamResponse response;
    CHECK(response.ParseFromArray(reply.message.data(), reply.bytes));
    if (response.has_result()) {
      v1::Tensor& y = *response.mutable_result()->mutable_y();
      y.set_data(std::string_view(memory_ + kOutput, y.shape(0) * y.shape(1) * 4));
    }
    return Outcome(response);
  }

  absl::StatusOr<v1::ComputeResponse> Call(const ShmRequest& request) {
    Send(request);
    return Receive();
  }

  char At(uint64_t offset) const { return memory_[offset]; }

  absl::Status welcome;

 private:
  ShmControl& control() { return *reinterpret_cast<ShmControl*>(memory_); }

  Descriptor socket_{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
  char* memory_;
  uint64_t bytes_;
  uint32_t sent_ = 0;
  uint32_t received_ = 0;
};

using SharedMemoryTest = ServiceTest;

TEST_F(SharedMemoryTest, ComputesInPlaceOrByCopyingAndWritesOnlyTheResult) {
  Start();
  for (const bool can_import : {true, false}) {
    engine_.can_import = can_import;
    RawSession session(options_.shm_socket);
    ASSERT_OK(session.welcome);
    // More than a turn of the rings.
    for (int i = 0; i < 300; ++i) ASSERT_THAT(session.Call(session.Place(Small(i))), Gives(256 * i));
    EXPECT_EQ(session.At(kOutput + 64 * 4), 0);
    EXPECT_OK(session.Call(session.Place(MulMat("ones", Filled({0, 256}, 1)))));
  }
  EXPECT_EQ(Metric(R"(quern_transport_requests_total{transport="shared_memory"})"), 602);
  EXPECT_EQ(Must(RawClient("unix:" + ShmGrpcPath(options_.shm_socket)).List()).models_size(), 1);
}

TEST_F(SharedMemoryTest, RefusesMemoryThatCouldFaultOrIsTooLarge) {
  options_.limits.max_shm_bytes = kBytes;
  Start();
  const std::string& path = options_.shm_socket;
  EXPECT_THAT(RawSession(path, kBytes, F_SEAL_GROW).welcome, FailsWith(kInvalidArgument, "F_SEAL_SHRINK"));
  EXPECT_THAT(RawSession(path, kShmAlignment).welcome, FailsWith(kInvalidArgument, "has 65536 bytes"));
  EXPECT_THAT(RawSession(path, kBytes - 4096).welcome, FailsWith(kInvalidArgument, "multiple of 65536"));
  EXPECT_THAT(RawSession(path, kBytes, F_SEAL_SHRINK, {.version = 9}).welcome,
              FailsWith(kFailedPrecondition, "version 9"));
  const RawSession first(path);
  EXPECT_OK(first.welcome);
  EXPECT_THAT(RawSession(path).welcome, FailsWith(kResourceExhausted, "--max-shm-bytes"));
}

TEST_F(SharedMemoryTest, ChecksEveryRegion) {
  Start();
  RawSession session(options_.shm_socket);
  const ShmRequest good = session.Place(Small());
  const auto call = [&](ShmRegion ShmRequest::* field, ShmRegion region) {
    ShmRequest request = good;
    request.*field = region;
    return session.Call(request);
  };
  for (const auto field : {&ShmRequest::message, &ShmRequest::input, &ShmRequest::output}) {
    for (const ShmRegion region :
         {ShmRegion{0, 1024}, {kBytes - 16, 1024}, {kInput, UINT64_MAX}, {UINT64_MAX - 15, 1024}}) {
      EXPECT_THAT(call(field, region), FailsWith(kInvalidArgument, "expected it to lie between"));
    }
  }
  EXPECT_THAT(call(&ShmRequest::input, {kInput + 2, 1024}), FailsWith(kInvalidArgument, "multiple of 16"));
  EXPECT_THAT(call(&ShmRequest::input, {kInput, 1020}), FailsWith(kInvalidArgument, "x.data has 1020 bytes"));
  EXPECT_THAT(call(&ShmRequest::output, {kOutput, 255}), FailsWith(kInvalidArgument, "at least 256"));
  EXPECT_THAT(call(&ShmRequest::message, {kOutput, 9}), FailsWith(kInvalidArgument, "not a valid"));
  EXPECT_THAT(session.Call(good), Gives(256));
  // Escaping makes this error longer than a reply.
  EXPECT_THAT(session.Call(session.Place(MulMat(std::string(200, '\1'), Filled({1, 256}, 1)))),
              FailsWith(kNotFound, "weight.name"));
}

TEST_F(SharedMemoryTest, ARingOfRefusedMessagesIsNotHeldAllAtOnce) {
  constexpr int64_t kMessageBytes = 2 << 20;
  const auto peak_bytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
  };
  Start();
  RawSession session(options_.shm_socket, 2 * kMessageBytes);
  const v1::StreamRequest request = MulMat(std::string(kMessageBytes, 'w'), Filled({0, 256}, 1));
  const int64_t before = peak_bytes();
  session.Send(session.Place(request), kShmRingEntries);
  for (uint32_t i = 0; i < kShmRingEntries; ++i) ASSERT_THAT(session.Receive(), FailsWith(kNotFound, "weight.name"));
  EXPECT_LT(peak_bytes() - before, kMessageBytes * kShmRingEntries / 8);
}

TEST_F(SharedMemoryTest, AnImpossibleCountEndsOnlyThatSession) {
  Start();
  RawSession other(options_.shm_socket);
  for (const uint32_t count : {kShmRingEntries + 1, UINT32_MAX}) {
    RawSession session(options_.shm_socket);
    session.Publish(count);
    EXPECT_EQ(session.Receive().status().code(), kAborted);
  }
  EXPECT_THAT(other.Call(other.Place(Small())), Gives(256));
}

TEST_F(SharedMemoryTest, ADeadClientsMemoryLastsOnlyWhileTheGpuUsesIt) {
  Start();
  engine_.Hold();
  {
    RawSession session(options_.shm_socket);
    session.Send(session.Place(Small()), kShmRingEntries);
    ASSERT_TRUE(MetricReaches("quern_queued_requests", kShmRingEntries));
    ASSERT_TRUE(Eventually([&] { return !engine_.submissions().empty(); }));
  }
  ASSERT_TRUE(Eventually([&] { return Metric(R"(quern_requests_total{call="MulMat",code="CANCELLED"})") > 0; }));
  EXPECT_EQ(Metric("quern_shared_memory_bytes"), kBytes);
  engine_.Release();
  EXPECT_TRUE(MetricReaches("quern_shared_memory_bytes", 0));
  EXPECT_TRUE(MetricReaches("quern_queued_bytes", 0));
}

TEST_F(SharedMemoryTest, TakesNeitherALiveServersSocketNorAnotherFile) {
  Start();
  const auto start_another = [&] { return Server::Start(options_, engine_, {}); };
  EXPECT_THAT(start_another().status().message(), testing::HasSubstr("cannot listen on --shm-socket"));
  EXPECT_OK(RawSession(options_.shm_socket).welcome);
  options_.shm_socket = folder_ / "toy.gguf";
  EXPECT_FALSE(start_another().ok());
  EXPECT_TRUE(std::filesystem::is_regular_file(options_.shm_socket));
}

}  // namespace
}  // namespace quern
