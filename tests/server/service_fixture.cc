#include "tests/server/service_fixture.h"

#include "kernels/formats/gguf_writer.h"
#include "tests/support/server_process.h"

namespace quern {

ServiceTest::ServiceTest() {
  GgufWriter toy;
  toy.AddTensor("ones", WeightType::kQ8_0, {64, 256}, ConstantQ8(64 * 256, 1));
  std::vector<std::byte> experts;
  for (int8_t value = 1; value <= 4; ++value) {
    std::ranges::copy(ConstantQ8(64 * 256, value), std::back_inserter(experts));
  }
  toy.AddTensor("experts", WeightType::kQ8_0, {4, 64, 256}, experts);
  CHECK_OK(toy.Write(folder_ / "toy.gguf"));

  options_.listen = options_.metrics_listen = "127.0.0.1:0";
  options_.shm_socket = folder_ / "shm";
  options_.model_dir = folder_.path();
  options_.slice_us = 100;
  // Polling is off by default on a software device, and the real program's tests cover that.
  options_.poll_us = 200;
  options_.network_threads = 3;
}

void ServiceTest::Listen() {
  server_ = Must(Server::Start(options_, engine_, [this](const absl::Status&) { device_lost_ = true; }));
  client_.emplace(server_->address());
}

void ServiceTest::Start() {
  Listen();
  CHECK_OK(server_->BeginServing(Must(OpenModelFiles({folder_ / "toy.gguf"}, {})), [] { return false; }));
}

void ServiceTest::Occupy() {
  engine_.Hold();
  occupier_.emplace(*client_);
  const size_t before = engine_.submissions().size();
  for (size_t i = 1; i <= Engine::kMaxSubmissions; ++i) {
    occupier_->Send(MulMat("ones", Filled({i == 1 ? 1U : 60U, 256}, 1)));
    CHECK(Eventually([&] { return engine_.submissions().size() == before + i; }));
  }
}

double ServiceTest::Metric(std::string_view series) const { return ScrapeMetric(server_->metrics_address(), series); }

bool ServiceTest::MetricReaches(std::string_view series, double value) const {
  return Eventually([&] { return Metric(series) == value; });
}

}  // namespace quern
