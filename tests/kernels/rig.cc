#include "tests/kernels/rig.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>

#include "kernels/formats/gguf_weights.h"
#include "tests/support/files.h"

namespace quern {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr std::byte kNanByte{0xFF};  // Any run of these is a NaN in all three element types.

std::unique_ptr<HostBuffer> Guarded(Engine& engine, size_t bytes, HostUse use) {
  auto buffer = Must(engine.Allocate(bytes + 2 * kGuardBytes, use));
  std::ranges::fill(buffer->bytes(), kNanByte);
  return buffer;
}

std::map<std::string, std::unique_ptr<Rig>>& SharedRigs() {
  static auto& rigs = *new std::map<std::string, std::unique_ptr<Rig>>;
  return rigs;
}

// Drivers and layers do not expect devices to be destroyed during exit.
class CloseSharedRigs : public testing::Environment {
  void TearDown() override { SharedRigs().clear(); }
};
const testing::Environment* const kCloseSharedRigs = testing::AddGlobalTestEnvironment(new CloseSharedRigs);

}  // namespace

TestWeight TestWeight::Random(WeightSpec spec, uint64_t seed) {
  std::vector<std::byte> bytes = RandomWeightBytes(spec, seed);
  return {std::move(spec), std::move(bytes)};
}

TestWeight TestWeight::Floats(WeightType type, uint32_t columns, std::span<const float> values) {
  return {{type, 1, static_cast<uint32_t>(values.size() / columns), columns}, FromFloats(ElementTypeOf(type), values)};
}

TestWeight TestWeight::Uniform(uint32_t matrices, uint32_t rows, uint32_t columns,
                               const std::function<int(uint32_t)>& value) {
  TestWeight weight{{WeightType::kQ8_0, matrices, rows, columns}};
  weight.bytes.resize(weight.spec.FileBytes());
  const size_t matrix_bytes = weight.bytes.size() / matrices;
  const uint16_t one = FloatToHalf(1);
  for (uint32_t matrix = 0; matrix < matrices; ++matrix) {
    std::byte* first = &weight.bytes[matrix * matrix_bytes];
    std::memset(first, value(matrix), matrix_bytes);
    for (size_t block = 0; block < matrix_bytes; block += 34) std::memcpy(first + block, &one, 2);
  }
  return weight;
}

TestWeight TestWeight::FromFile(std::string_view file, std::string_view tensor) {
  const GgufModel model = Must(GgufModel::Open(TestData(file)));
  const GgufWeight weight =
      Must(SelectWeights(model, [&](std::string_view name) { return name == tensor; })).weights.at(0);
  return {weight.spec, Must(model.ReadAll(*weight.tensor))};
}

std::vector<float> FloatsFromFile(std::string_view file, std::string_view tensor) {
  const GgufModel model = Must(GgufModel::Open(TestData(file)));
  return Must(model.ReadFloats(*model.Find(tensor)));
}

Call Call::Dense(const WeightSpec& spec, uint32_t tokens, uint64_t seed) {
  return {.tokens = tokens, .x = RandomActivations(size_t{tokens} * spec.columns, seed)};
}

Call Call::Routed(const WeightSpec& spec, uint32_t tokens, uint32_t inputs_per_token, uint32_t slots, uint64_t seed) {
  return {tokens, inputs_per_token,
          slots,  RandomIds(tokens, slots, spec.matrices, 1, seed),
          {},     RandomActivations(size_t{tokens} * inputs_per_token * spec.columns, seed)};
}

std::vector<Path> AllPaths() {
  return {{"vector", "vector", Precision::kExact},       {"tiled", "tiled", Precision::kExact},
          {"coopmat", "coopmat", Precision::kDefault},   {"int8", "coopmat", Precision::kInt8},
          {"coopmat2", "coopmat2", Precision::kDefault}, {"automatic", "auto", Precision::kDefault}};
}

std::string TestDevice() {
  const char* device = std::getenv("QUERN_TEST_DEVICE");
  return device ? device : "cpu";
}

Rig::Rig(const std::string& kernel, const std::function<void(DeviceFacts&)>& restrict_facts)
    : engine_(Must(VulkanEngine::Open({.device = TestDevice(), .kernel = kernel}, restrict_facts))) {}

Rig* Rig::Shared(const std::string& kernel) {
  if (kernel != "auto" && std::ranges::count(Shared("auto")->engine().device().kernels, kernel) == 0) return nullptr;
  std::unique_ptr<Rig>& rig = SharedRigs()[kernel];
  if (!rig) rig = std::make_unique<Rig>(kernel);
  return rig.get();
}

std::shared_ptr<const Weight> Rig::Load(const TestWeight& weight) {
  const auto loader = Must(engine_->BeginWeight(weight.spec));
  const auto pieces = loader->pieces();
  const auto write = [&](size_t first) {
    for (size_t i = first; i < pieces.size(); i += 4) {
      CHECK_OK(loader->Write(i, std::span(weight.bytes).subspan(pieces[i].offset, pieces[i].bytes)));
    }
  };
  std::vector<std::jthread> writers;
  for (size_t first = 0; first < std::min<size_t>(4, pieces.size()); ++first) writers.emplace_back(write, first);
  writers.clear();
  return Must(loader->Finish());
}

std::vector<std::vector<float>> Rig::RunAll(const Operation& operation, const std::vector<Call>& calls) {
  Product product{operation};
  std::vector<std::unique_ptr<HostBuffer>> inputs, outputs;
  for (const Call& call : calls) {
    const std::vector<std::byte> x = FromFloats(call.input_type, call.x);
    const size_t per_token =
        operation.down ? operation.down->spec().rows : size_t{call.slots} * operation.weight->spec().rows;
    inputs.push_back(Guarded(*engine_, x.size(), HostUse::kInput));
    outputs.push_back(Guarded(*engine_, call.tokens * per_token * ElementBytes(call.output_type), HostUse::kOutput));
    std::ranges::copy(x, &inputs.back()->bytes()[kGuardBytes]);
    product.shares.push_back({call.routing(),
                              {inputs.back().get(), kGuardBytes, call.input_type},
                              {outputs.back().get(), kGuardBytes, call.output_type}});
  }
  CHECK(Must(Must(engine_->Submit({&product, 1}))->Wait(absl::InfiniteDuration())));

  std::vector<std::vector<float>> results;
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::span<const std::byte> bytes = outputs[i]->bytes();
    EXPECT_EQ(
        std::ranges::count(bytes.first(kGuardBytes), kNanByte) + std::ranges::count(bytes.last(kGuardBytes), kNanByte),
        2 * kGuardBytes);
    results.push_back(ToFloats(calls[i].output_type, bytes.subspan(kGuardBytes, bytes.size() - 2 * kGuardBytes)));
  }
  return results;
}

double Rig::Error(const TestWeight& weight, const Call& call, Precision precision, uint32_t max_rows) {
  return ProductError(ReferenceProduct(weight.view(), call.routing(), call.x, max_rows),
                      Run({.weight = Load(weight), .precision = precision}, call));
}

void PathTest::SetUp() {
  if (!Rig::Shared(GetParam().kernel)) GTEST_SKIP() << "the device lacks this kernel";
}

}  // namespace quern
