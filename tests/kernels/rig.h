// Drives an engine as the server does, from plain vectors.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/engine/vulkan_engine.h"
#include "kernels/formats/reference.h"
#include "kernels/formats/synthetic.h"
#include "tests/support/status.h"

namespace quern {

struct TestWeight {
  WeightSpec spec;
  std::vector<std::byte> bytes;

  static TestWeight Random(WeightSpec spec, uint64_t seed = 1);
  static TestWeight Floats(WeightType type, uint32_t columns, std::span<const float> values);
  // Q8_0, every weight of matrix e being value(e).
  static TestWeight Uniform(uint32_t matrices, uint32_t rows, uint32_t columns,
                            const std::function<int(uint32_t)>& value);
  static TestWeight FromFile(std::string_view file, std::string_view tensor);

  WeightView view() const { return {spec, bytes}; }
};

std::vector<float> FloatsFromFile(std::string_view file, std::string_view tensor);

// One caller's tokens.
struct Call {
  uint32_t tokens = 0;
  uint32_t inputs_per_token = 1;
  uint32_t slots = 1;
  std::vector<int32_t> ids;
  std::vector<float> router_weights;
  std::vector<float> x;
  ElementType input_type = ElementType::kF32;
  ElementType output_type = ElementType::kF32;

  static Call Dense(const WeightSpec& spec, uint32_t tokens, uint64_t seed = 2);
  static Call Routed(const WeightSpec& spec, uint32_t tokens, uint32_t inputs_per_token, uint32_t slots,
                     uint64_t seed = 2);

  Routing routing() const { return {tokens, inputs_per_token, slots, ids, router_weights}; }
};

// A kernel as --kernel names it, with the precision that reaches one of its shaders.
struct Path {
  std::string name;
  std::string kernel;
  Precision precision = Precision::kDefault;

  friend std::ostream& operator<<(std::ostream& out, const Path& path) { return out << path.name; }
};

std::vector<Path> AllPaths();

// The device is QUERN_TEST_DEVICE, or lavapipe.
std::string TestDevice();

class Rig {
 public:
  explicit Rig(const std::string& kernel, const std::function<void(DeviceFacts&)>& restrict_facts = nullptr);

  // Kept for the whole run, with its compiled pipelines. Null if the device lacks the kernel.
  static Rig* Shared(const std::string& kernel);

  VulkanEngine& engine() { return *engine_; }
  std::shared_ptr<const Weight> Load(const TestWeight& weight);

  // Merges the calls into one product. Every tensor lies between NaNs, and those around the outputs must survive.
  std::vector<std::vector<float>> RunAll(const Operation& operation, const std::vector<Call>& calls);
  std::vector<float> Run(const Operation& operation, const Call& call) { return RunAll(operation, {call})[0]; }

  // Loads, multiplies and measures against float64.
  double Error(const TestWeight& weight, const Call& call, Precision precision, uint32_t max_rows = UINT32_MAX);

 private:
  std::unique_ptr<VulkanEngine> engine_;
};

// Runs once for each path, and skips those that the device lacks.
class PathTest : public testing::TestWithParam<Path> {
 protected:
  void SetUp() override;
  Rig& rig() const { return *Rig::Shared(GetParam().kernel); }
  Precision precision() const { return GetParam().precision; }
  double bound() const { return ProductErrorBound(precision()); }
  Operation Plain(const TestWeight& weight) const { return {.weight = rig().Load(weight), .precision = precision()}; }
};

#define QUERN_FOR_EACH_PATH(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(AllPaths()), testing::PrintToStringParamName())

}  // namespace quern
