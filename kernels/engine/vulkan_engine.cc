#include "kernels/engine/vulkan_engine.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/engine/encode.h"
#include "kernels/engine/probe.h"
#include "kernels/engine/resident_weight.h"

namespace quern {
namespace {

constexpr double kBusBytesPerSecond = 50e9;  // PCIe 5.0, measured in each direction.

DeviceDescription Describe(const gpu::DeviceInfo& info, const DeviceFacts& facts) {
  DeviceDescription description{.index = info.index,
                                .name = info.name,
                                .driver = info.driver,
                                .software = facts.software,
                                .memory_bytes = facts.memory_bytes,
                                .subgroup_size = facts.subgroup_size,
                                .unusable_because = info.unusable_because};
  if (!info.unusable_because.empty()) return description;
  for (const Kernel kernel : KernelsOf(facts)) description.kernels.emplace_back(KernelName(kernel));
  return description;
}

absl::StatusOr<std::optional<Kernel>> ForcedKernel(const std::string& name, const DeviceDescription& device,
                                                   const DeviceFacts& facts) {
  if (name == "auto") return std::nullopt;
  for (const Kernel kernel : KernelsOf(facts)) {
    if (name == KernelName(kernel)) return kernel;
  }
  return absl::FailedPreconditionError(absl::StrFormat("%s cannot run the kernel \"%s\"; it has auto, %s", device.name,
                                                       name, absl::StrJoin(device.kernels, ", ")));
}

}  // namespace

class VulkanEngine::Running : public Submission {
 public:
  explicit Running(VulkanEngine& engine) : engine_(engine), recorder_(std::move(engine.idle_recorders_.back())) {
    engine.idle_recorders_.pop_back();
  }

  ~Running() override {
    if (in_flight_) Wait(absl::InfiniteDuration()).IgnoreError();
    engine_.idle_recorders_.push_back(std::move(recorder_));
  }

  absl::Status Start(std::span<const Product> products) {
    ABSL_RETURN_IF_ERROR(recorder_->Begin());
    for (const Product& product : products) {
      ABSL_RETURN_IF_ERROR(Encode(product, engine_.facts_, *engine_.pipelines_, *recorder_));
    }
    ABSL_RETURN_IF_ERROR(recorder_->End());
    ABSL_RETURN_IF_ERROR(recorder_->commands().Submit());
    in_flight_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Wait(absl::Duration timeout) override {
    absl::StatusOr<bool> done = recorder_->commands().Wait(timeout);
    in_flight_ = done.ok() && !*done;
    return done;
  }

  absl::Duration gpu_time() const override { return recorder_->commands().Elapsed(); }
  uint32_t dispatches() const override { return recorder_->dispatches(); }

 private:
  VulkanEngine& engine_;
  std::unique_ptr<Recorder> recorder_;
  bool in_flight_ = false;
};

absl::StatusOr<std::unique_ptr<VulkanEngine>> VulkanEngine::Open(
    const EngineOptions& options, const std::function<void(DeviceFacts&)>& restrict_facts) {
  ABSL_ASSIGN_OR_RETURN(auto opened, gpu::OpenDevice(options.device, options.pipeline_cache));
  std::unique_ptr<VulkanEngine> engine(new VulkanEngine(std::move(opened)));
  gpu::Device& device = *engine->device_;
  ABSL_ASSIGN_OR_RETURN(engine->facts_, ProbeDevice(device));
  if (restrict_facts) restrict_facts(engine->facts_);
  engine->description_ = Describe(device.info(), engine->facts_);
  ABSL_ASSIGN_OR_RETURN(engine->forced_, ForcedKernel(options.kernel, engine->description_, engine->facts_));

  ABSL_ASSIGN_OR_RETURN(engine->pipelines_, Pipelines::Create(device, engine->facts_));
  // The CPU writes device memory as fast as its own, and that spares the GPU a trip over the bus.
  ABSL_ASSIGN_OR_RETURN(engine->input_pool_, HostPool::Create(device, gpu::Placement::kDeviceMapped));
  ABSL_ASSIGN_OR_RETURN(engine->output_pool_, HostPool::Create(device, gpu::Placement::kHost));
  for (uint32_t lane = 0; lane < kMaxSubmissions; ++lane) {
    ABSL_ASSIGN_OR_RETURN(engine->idle_recorders_.emplace_back(),
                          Recorder::Create(device, lane, engine->facts_.ScratchBytes()));
  }
  return engine;
}

absl::StatusOr<std::unique_ptr<WeightLoader>> VulkanEngine::BeginWeight(WeightSpec spec) {
  ABSL_RETURN_IF_ERROR(ValidateWeightSpec(spec));
  ABSL_ASSIGN_OR_RETURN(std::vector<Band> bands, AllocateBands(*device_, facts_, spec));
  Planner planner(facts_, spec, forced_);
  return MakeLoader(
      std::make_shared<ResidentWeight>(std::move(spec), std::move(planner), std::move(bands), weight_bytes_), uploader_,
      *pipelines_);
}

absl::StatusOr<std::unique_ptr<HostBuffer>> VulkanEngine::Allocate(uint64_t bytes, HostUse use) {
  return (use == HostUse::kInput ? input_pool_ : output_pool_)->Allocate(bytes);
}

absl::StatusOr<std::unique_ptr<HostBuffer>> VulkanEngine::Import(std::span<std::byte> mapping) {
  ABSL_ASSIGN_OR_RETURN(auto buffer, device_->Import(mapping));
  return OwnWholeBuffer(std::move(buffer));
}

absl::Duration VulkanEngine::Estimate(const Operation& operation, uint64_t tokens, uint32_t slots) const {
  const uint64_t host_floats =
      tokens * (operation.weight->spec().columns + uint64_t{operation.down ? 1 : slots} * operation.result_columns());
  double seconds = static_cast<double>(host_floats * sizeof(float)) / kBusBytesPerSecond;
  for (const Weight* weight : {operation.weight.get(), operation.gate.get(), operation.down.get()}) {
    if (weight) seconds += ResidentWeight::Of(*weight).planner().RoughSeconds(tokens * slots, operation.precision);
  }
  return absl::Seconds(seconds);
}

absl::StatusOr<std::unique_ptr<Submission>> VulkanEngine::Submit(std::span<const Product> products) {
  if (idle_recorders_.empty()) return absl::FailedPreconditionError("too many submissions exist at once");
  auto running = std::make_unique<Running>(*this);
  ABSL_RETURN_IF_ERROR(running->Start(products));
  return running;
}

absl::StatusOr<std::vector<DeviceDescription>> ListDevices() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<gpu::DeviceInfo> infos, gpu::ListDevices());
  std::vector<DeviceDescription> descriptions;
  descriptions.reserve(infos.size());
  for (const gpu::DeviceInfo& info : infos) descriptions.push_back(Describe(info, info.facts));
  return descriptions;
}

absl::StatusOr<std::unique_ptr<Engine>> OpenEngine(const EngineOptions& options) { return VulkanEngine::Open(options); }

}  // namespace quern
