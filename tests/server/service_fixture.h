// A server in this process, on the CPU engine.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string_view>

#include "server/server.h"
#include "tests/server/raw_client.h"
#include "tests/support/cpu_engine.h"
#include "tests/support/eventually.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace quern {

// The model "toy" has "ones", Q8_0 [64, 256] of ones, and "experts", Q8_0 [4, 64, 256] where expert e is all e + 1.
class ServiceTest : public testing::Test {
 protected:
  ServiceTest();
  ~ServiceTest() override { engine_.Release(); }

  // With `options_` as they now are. Start is Listen and then loading "toy".
  void Listen();
  void Start();

  // Holds the engine and fills its submissions, so that later requests queue until it is released.
  void Occupy();

  double Metric(std::string_view series) const;
  bool MetricReaches(std::string_view series, double value) const;

  static v1::StreamRequest Small(float value = 1) { return MulMat("ones", Filled({1, 256}, value)); }

  TempFolder folder_;
  ServerOptions options_;
  CpuEngine engine_;
  std::atomic<bool> device_lost_ = false;
  std::unique_ptr<Server> server_;
  std::optional<RawClient> client_;
  std::optional<RawClient::Stream> occupier_;
};

// A response whose results all equal `value`.
MATCHER_P(Gives, value, "") {
  *result_listener << "whose status is " << arg.status();
  return arg.ok() && !ValuesOf(*arg).empty() &&
         ExplainMatchResult(testing::Each(value), ValuesOf(*arg), result_listener);
}

}  // namespace quern
