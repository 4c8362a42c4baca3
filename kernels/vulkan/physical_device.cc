#include "kernels/vulkan/physical_device.h"

#include <algorithm>
#include <array>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace quern::gpu {
namespace {

constexpr std::array kOptionalExtensions = {vk::KHRCooperativeMatrixExtensionName,
                                            vk::NVCooperativeMatrix2ExtensionName,
                                            vk::EXTExternalMemoryHostExtensionName,
                                            vk::EXTMemoryBudgetExtensionName,
                                            vk::KHRPipelineExecutablePropertiesExtensionName,
                                            vk::NVShaderSmBuiltinsExtensionName,
                                            vk::AMDShaderCorePropertiesExtensionName};

// Vulkan has no portable count of multiprocessors. A wrong guess costs speed on small products, nothing else.
constexpr uint32_t kUnknownDiscreteMultiprocessors = 32, kUnknownIntegratedMultiprocessors = 8;

template <typename T>
T Property(vk::PhysicalDevice device) {
  return device.getProperties2<vk::PhysicalDeviceProperties2, T>().template get<T>();
}

template <typename T>
T Feature(vk::PhysicalDevice device) {
  return device.getFeatures2<vk::PhysicalDeviceFeatures2, T>().template get<T>();
}

// Every other feature that CreateDevice always asks for is part of Vulkan 1.3.
std::string MissingRequirement(vk::PhysicalDevice device) {
  using Operation = vk::SubgroupFeatureFlagBits;
  constexpr vk::SubgroupFeatureFlags kOperations = Operation::eArithmetic | Operation::eShuffle;
  if (device.getProperties().apiVersion < kApiVersion) return "its driver is older than Vulkan 1.3";
  if (!device.getFeatures().shaderInt64) return "it lacks 64-bit integers";
  if (!Feature<vk::PhysicalDeviceVulkan11Features>(device).storageBuffer16BitAccess) return "it lacks 16-bit storage";
  const auto subgroups = Property<vk::PhysicalDeviceVulkan11Properties>(device);
  if ((subgroups.subgroupSupportedOperations & kOperations) != kOperations || subgroups.subgroupSize < 4) {
    return "it lacks subgroup arithmetic or shuffles";
  }
  return "";
}

// A family without graphics, where there is one, has queues that run side by side.
void ChooseQueues(PhysicalDevice& physical) {
  const auto families = physical.handle.getQueueFamilyProperties();
  const auto best = std::ranges::max_element(families, {}, [](const vk::QueueFamilyProperties& family) {
    return std::pair(static_cast<bool>(family.queueFlags & vk::QueueFlagBits::eCompute),
                     !(family.queueFlags & vk::QueueFlagBits::eGraphics));
  });
  physical.queue_family = best - families.begin();
  physical.queue_count = best->queueCount;
  physical.timestamp_bits = best->timestampValidBits;
}

uint32_t CountMultiprocessors(const PhysicalDevice& physical) {
  if (physical.info.facts.software) return std::max(1U, std::thread::hardware_concurrency());
  if (physical.Has(vk::NVShaderSmBuiltinsExtensionName)) {
    return Property<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(physical.handle).shaderSMCount;
  }
  if (physical.Has(vk::AMDShaderCorePropertiesExtensionName)) {
    const auto cores = Property<vk::PhysicalDeviceShaderCorePropertiesAMD>(physical.handle);
    return cores.shaderEngineCount * cores.shaderArraysPerEngineCount * cores.computeUnitsPerShaderArray;
  }
  return physical.discrete ? kUnknownDiscreteMultiprocessors : kUnknownIntegratedMultiprocessors;
}

void SurveyLimits(PhysicalDevice& physical) {
  const vk::PhysicalDeviceLimits limits = physical.handle.getProperties().limits;
  const auto properties11 = Property<vk::PhysicalDeviceVulkan11Properties>(physical.handle);
  const auto properties13 = Property<vk::PhysicalDeviceVulkan13Properties>(physical.handle);
  DeviceFacts& facts = physical.info.facts;
  physical.timestamp_nanoseconds = limits.timestampPeriod;
  physical.subgroup_size_selectable =
      static_cast<bool>(properties13.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute);
  facts.subgroup_size = physical.subgroup_size_selectable
                            ? std::clamp(32U, properties13.minSubgroupSize, properties13.maxSubgroupSize)
                            : properties11.subgroupSize;
  facts.multiprocessors = CountMultiprocessors(physical);
  facts.shared_bytes = limits.maxComputeSharedMemorySize;
  facts.max_invocations = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
  if (physical.subgroup_size_selectable) {
    facts.max_invocations = std::min<uint64_t>(
        facts.max_invocations, uint64_t{properties13.maxComputeWorkgroupSubgroups} * facts.subgroup_size);
  }
  facts.max_grid = std::ranges::min(limits.maxComputeWorkGroupCount);
  facts.max_buffer_bytes = std::min(properties11.maxMemoryAllocationSize, properties13.maxBufferSize);
  const vk::PhysicalDeviceMemoryProperties memory = physical.handle.getMemoryProperties();
  for (const vk::MemoryHeap& heap : std::span(memory.memoryHeaps).first(memory.memoryHeapCount)) {
    if (heap.flags & vk::MemoryHeapFlagBits::eDeviceLocal) facts.memory_bytes = std::max(facts.memory_bytes, heap.size);
  }
}

// Of the shapes that divide a tile, the narrowest, since few tokens are the common case; then the largest.
std::optional<MatrixShape> BestShape(std::span<const vk::CooperativeMatrixPropertiesKHR> offers,
                                     vk::ComponentTypeKHR operands, vk::ComponentTypeKHR sums) {
  std::optional<MatrixShape> best;
  for (const auto& offer : offers) {
    const MatrixShape shape{offer.MSize, offer.NSize, offer.KSize};
    if (offer.scope != vk::ScopeKHR::eSubgroup || offer.saturatingAccumulation || offer.AType != operands ||
        offer.BType != operands || offer.CType != sums || offer.ResultType != sums || 16 % shape.m != 0 ||
        16 % shape.n != 0 || 32 % shape.k != 0 || std::min({shape.m, shape.n, shape.k}) < 8) {
      continue;
    }
    if (!best || shape.n < best->n || (shape.n == best->n && shape.m * shape.k > best->m * best->k)) best = shape;
  }
  return best;
}

void SurveyMatrices(const Instance& instance, PhysicalDevice& physical) {
  using Type = vk::ComponentTypeKHR;
  DeviceFacts& facts = physical.info.facts;
  const auto features12 = Feature<vk::PhysicalDeviceVulkan12Features>(physical.handle);
  if (!physical.Has(vk::KHRCooperativeMatrixExtensionName) || !features12.shaderFloat16 || facts.subgroup_size > 32 ||
      !Feature<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>(physical.handle).cooperativeMatrix) {
    return;
  }
  // Lavapipe 26.2 offers them at any subgroup size, but with 16 it crashes while compiling a product.
  if (facts.software && facts.subgroup_size > 8) return;
  const auto offers = physical.handle.getCooperativeMatrixPropertiesKHR(instance.extensions());
  facts.half_matrices = BestShape(offers, Type::eFloat16, Type::eFloat32);
  if (!facts.half_matrices) return;

  // Integer sums are rescaled into an F32 accumulator of the same size, which has to exist too.
  const std::optional<MatrixShape> integers = BestShape(offers, Type::eSint8, Type::eSint32);
  if (features12.shaderInt8 && integers && integers->m == facts.half_matrices->m &&
      integers->n == facts.half_matrices->n) {
    facts.int8_matrices = integers;
  }
  if (physical.Has(vk::NVCooperativeMatrix2ExtensionName)) {
    const auto has = Feature<vk::PhysicalDeviceCooperativeMatrix2FeaturesNV>(physical.handle);
    facts.workgroup_matrices = has.cooperativeMatrixWorkgroupScope && has.cooperativeMatrixFlexibleDimensions &&
                               has.cooperativeMatrixPerElementOperations && has.cooperativeMatrixTensorAddressing &&
                               has.cooperativeMatrixBlockLoads;
  }
}

PhysicalDevice Survey(const Instance& instance, vk::PhysicalDevice handle, uint32_t index) {
  const vk::PhysicalDeviceProperties properties = handle.getProperties();
  PhysicalDevice physical{
      .handle = handle,
      .info = {.index = index, .name = properties.deviceName, .unusable_because = MissingRequirement(handle)},
      .discrete = properties.deviceType == vk::PhysicalDeviceType::eDiscreteGpu};
  physical.info.facts.software = properties.deviceType == vk::PhysicalDeviceType::eCpu;
  if (!physical.info.unusable_because.empty()) return physical;

  const auto driver = Property<vk::PhysicalDeviceVulkan12Properties>(handle);
  physical.info.driver = absl::StrCat(driver.driverName.data(), " ", driver.driverInfo.data());
  for (const vk::ExtensionProperties& offered : handle.enumerateDeviceExtensionProperties()) {
    std::ranges::copy_if(kOptionalExtensions, std::back_inserter(physical.extensions),
                         [&](std::string_view name) { return name == offered.extensionName.data(); });
  }
  ChooseQueues(physical);
  SurveyLimits(physical);
  SurveyMatrices(instance, physical);
  return physical;
}

std::string Seen(const std::vector<PhysicalDevice>& devices) {
  std::string seen;
  for (const PhysicalDevice& device : devices) {
    const DeviceInfo& info = device.info;
    absl::StrAppend(&seen, seen.empty() ? "" : ", ", info.index, ": ", info.name,
                    info.facts.software ? " (software)" : "",
                    info.unusable_because.empty() ? "" : absl::StrCat(" (unusable: ", info.unusable_because, ")"));
  }
  return seen.empty() ? "none" : seen;
}

}  // namespace

bool PhysicalDevice::Has(std::string_view extension) const {
  return std::ranges::find(extensions, extension) != extensions.end();
}

std::vector<PhysicalDevice> SurveyDevices(const Instance& instance) {
  std::vector<PhysicalDevice> devices;
  for (const vk::PhysicalDevice handle : instance.get().enumeratePhysicalDevices()) {
    devices.push_back(Survey(instance, handle, devices.size()));
  }
  return devices;
}

absl::StatusOr<PhysicalDevice> ChooseDevice(const std::vector<PhysicalDevice>& devices, const std::string& choice) {
  uint32_t index = 0;
  const bool by_index = absl::SimpleAtoi(choice, &index);
  if (!by_index && choice != "gpu" && choice != "cpu") {
    return absl::InvalidArgumentError(absl::StrFormat("device is \"%s\", expected gpu, cpu or an index", choice));
  }
  const auto rank = [](const PhysicalDevice& device) {
    return std::pair(device.discrete, device.info.facts.memory_bytes);
  };
  const PhysicalDevice* best = nullptr;
  for (const PhysicalDevice& device : devices) {
    const bool wanted = by_index ? device.info.index == index : device.info.facts.software == (choice == "cpu");
    if (wanted && device.info.unusable_because.empty() && (!best || rank(device) > rank(*best))) best = &device;
  }
  if (best) return *best;

  const char* cause = by_index ? "--list-devices shows what each can do"
                      : choice == "cpu"
                          ? "lavapipe, Mesa's software driver, is not installed"
                          : "the GPU's Vulkan driver is probably missing (NVIDIA's needs libegl1, libxext6 and, in "
                            "a container, graphics in NVIDIA_DRIVER_CAPABILITIES); --device cpu runs without a GPU";
  return absl::FailedPreconditionError(absl::StrFormat(
      "no usable Vulkan device matches --device %s; devices seen: %s; %s", choice, Seen(devices), cause));
}

vk::UniqueDevice CreateDevice(const PhysicalDevice& physical, uint32_t queues) {
  const DeviceFacts& facts = physical.info.facts;
  vk::PhysicalDeviceFeatures2 features{.features = {.shaderInt64 = true}};
  vk::PhysicalDeviceVulkan11Features features11{.storageBuffer16BitAccess = true};
  vk::PhysicalDeviceVulkan12Features features12{.shaderFloat16 = facts.half_matrices.has_value(),
                                                .shaderInt8 = facts.int8_matrices.has_value(),
                                                .hostQueryReset = true,
                                                .bufferDeviceAddress = true,
                                                .vulkanMemoryModel = true,
                                                .vulkanMemoryModelDeviceScope = true};
  vk::PhysicalDeviceVulkan13Features features13{
      .subgroupSizeControl = true, .computeFullSubgroups = true, .synchronization2 = true, .maintenance4 = true};
  vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices{.cooperativeMatrix = true};
  vk::PhysicalDeviceCooperativeMatrix2FeaturesNV matrices2{.cooperativeMatrixWorkgroupScope = true,
                                                           .cooperativeMatrixFlexibleDimensions = true,
                                                           .cooperativeMatrixPerElementOperations = true,
                                                           .cooperativeMatrixTensorAddressing = true,
                                                           .cooperativeMatrixBlockLoads = true};
  vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{.pipelineExecutableInfo = true};
  const auto enable = [&](auto& more) { more.pNext = std::exchange(features.pNext, &more); };
  enable(features11), enable(features12), enable(features13);
  if (facts.half_matrices) enable(matrices);
  if (facts.workgroup_matrices) enable(matrices2);
  if (physical.Has(vk::KHRPipelineExecutablePropertiesExtensionName)) enable(statistics);

  const std::vector<float> priorities(queues, 1);
  const vk::DeviceQueueCreateInfo queue_info{
      .queueFamilyIndex = physical.queue_family, .queueCount = queues, .pQueuePriorities = priorities.data()};
  return physical.handle.createDeviceUnique({.pNext = &features,
                                             .queueCreateInfoCount = 1,
                                             .pQueueCreateInfos = &queue_info,
                                             .enabledExtensionCount = static_cast<uint32_t>(physical.extensions.size()),
                                             .ppEnabledExtensionNames = physical.extensions.data()});
}

}  // namespace quern::gpu
