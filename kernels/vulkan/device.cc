#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <sstream>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/vulkan/context.h"

namespace quern::gpu {
namespace {

constexpr uint32_t kMaxQueues = 4;

class CompiledPipeline : public VulkanPipeline {
 public:
  CompiledPipeline(const Context& context, std::span<const uint32_t> spirv, std::span<const uint32_t> constants)
      : context_(context) {
    std::vector<vk::SpecializationMapEntry> entries(constants.size());
    for (uint32_t id = 0; id < entries.size(); ++id) entries[id] = vk::SpecializationMapEntry{id, 4 * id, 4};
    const vk::SpecializationInfo specialization{.mapEntryCount = static_cast<uint32_t>(entries.size()),
                                                .pMapEntries = entries.data(),
                                                .dataSize = constants.size_bytes(),
                                                .pData = constants.data()};
    const vk::UniqueShaderModule module =
        context.device->createShaderModuleUnique({.codeSize = spirv.size_bytes(), .pCode = spirv.data()});
    const vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
        .requiredSubgroupSize = context.physical.info.facts.subgroup_size};
    const vk::ComputePipelineCreateInfo description{
        .flags = has_statistics() ? vk::PipelineCreateFlagBits::eCaptureStatisticsKHR : vk::PipelineCreateFlags{},
        .stage = {.pNext = context.physical.subgroup_size_selectable ? &subgroups : nullptr,
                  .flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups,
                  .stage = vk::ShaderStageFlagBits::eCompute,
                  .module = *module,
                  .pName = "main",
                  .pSpecializationInfo = &specialization},
        .layout = *context.pipeline_layout};
    handle = context.device->createComputePipelineUnique(*context.pipeline_cache, description).value;
  }

  std::string Statistics() const override {
    std::string text;
    if (!has_statistics()) return text;
    for (const vk::PipelineExecutableStatisticKHR& statistic :
         context_.device->getPipelineExecutableStatisticsKHR({.pipeline = *handle}, context_.instance->extensions())) {
      if (statistic.format != vk::PipelineExecutableStatisticFormatKHR::eUint64) continue;
      absl::StrAppend(&text, text.empty() ? "" : ", ", statistic.name.data(), " ", statistic.value.u64);
    }
    return text;
  }

 private:
  bool has_statistics() const { return context_.physical.Has(vk::KHRPipelineExecutablePropertiesExtensionName); }

  const Context& context_;
};

class VulkanDevice : public Device {
 public:
  VulkanDevice(std::unique_ptr<Instance> instance, PhysicalDevice physical, std::filesystem::path cache_file)
      : context_{.instance = std::move(instance), .physical = std::move(physical)}, cache_file_(std::move(cache_file)) {
    const uint32_t queues = std::min(context_.physical.queue_count, kMaxQueues);
    context_.device = CreateDevice(context_.physical, queues);
    for (uint32_t i = 0; i < queues; ++i) {
      context_.queues.emplace_back().handle = context_.device->getQueue(context_.physical.queue_family, i);
    }

    const bool budgeted = context_.physical.Has(vk::EXTMemoryBudgetExtensionName);
    const VmaAllocatorCreateInfo description{
        .flags = VmaAllocatorCreateFlags{VMA_ALLOCATOR_CREATE_BUFFER_DEVICE_ADDRESS_BIT} |
                 (budgeted ? VMA_ALLOCATOR_CREATE_EXT_MEMORY_BUDGET_BIT : 0),
        .physicalDevice = context_.physical.handle,
        .device = *context_.device,
        .preferredLargeHeapBlockSize = 64 << 20,
        .instance = context_.instance->get(),
        .vulkanApiVersion = kApiVersion};
    VmaAllocator allocator = nullptr;
    Check(vmaCreateAllocator(&description, &allocator), "vmaCreateAllocator");
    context_.allocator.reset(allocator);

    const vk::PushConstantRange range{.stageFlags = vk::ShaderStageFlagBits::eCompute, .size = kMaxPushConstantBytes};
    context_.pipeline_layout =
        context_.device->createPipelineLayoutUnique({.pushConstantRangeCount = 1, .pPushConstantRanges = &range});
    // A driver ignores a cache that another one wrote.
    std::ostringstream contents;  // Unlike a stream iterator, this does not throw where the file cannot be read.
    contents << std::ifstream(cache_file_, std::ios::binary).rdbuf();
    const std::string_view saved = contents.view();
    context_.pipeline_cache =
        context_.device->createPipelineCacheUnique({.initialDataSize = saved.size(), .pInitialData = saved.data()});
  }

  const DeviceInfo& info() const override { return context_.physical.info; }

  uint64_t FreeBytes() const override {
    const VkPhysicalDeviceMemoryProperties* memory = nullptr;
    vmaGetMemoryProperties(context_.allocator.get(), &memory);
    // Otherwise the allocator asks the driver only every 30 allocations, and misses what other processes do.
    vmaSetCurrentFrameIndex(context_.allocator.get(), 0);
    std::array<VmaBudget, VK_MAX_MEMORY_HEAPS> budgets{};
    vmaGetHeapBudgets(context_.allocator.get(), budgets.data());
    uint64_t free = 0;
    for (uint32_t heap = 0; heap < memory->memoryHeapCount; ++heap) {
      if ((memory->memoryHeaps[heap].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0) continue;
      free = std::max(free, budgets[heap].budget - std::min(budgets[heap].budget, budgets[heap].usage));
    }
    return free;
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(uint64_t bytes, Placement placement) override {
    if (bytes > info().facts.max_buffer_bytes) {
      return absl::ResourceExhaustedError(absl::StrFormat("%d bytes exceed the device's largest buffer, %d bytes",
                                                          bytes, info().facts.max_buffer_bytes));
    }
    return Make(absl::StrCat("allocate ", bytes, " bytes"), [&] { return MakeBuffer(context_, bytes, placement); });
  }

  absl::StatusOr<std::unique_ptr<Buffer>> Import(std::span<std::byte> mapping) override {
    if (!context_.physical.Has(vk::EXTExternalMemoryHostExtensionName) ||
        mapping.size() > info().facts.max_buffer_bytes) {
      return absl::UnimplementedError("the device cannot import this host memory");
    }
    return Make("import host memory", [&] { return ImportBuffer(context_, mapping); });
  }

  absl::StatusOr<std::unique_ptr<Pipeline>> Compile(std::span<const uint32_t> spirv,
                                                    std::span<const uint32_t> constants) override {
    return Make("compile a shader", [&]() -> std::unique_ptr<Pipeline> {
      return std::make_unique<CompiledPipeline>(context_, spirv, constants);
    });
  }

  absl::Status SavePipelineCache() override {
    if (cache_file_.empty()) return absl::OkStatus();
    const std::scoped_lock lock(cache_mutex_);
    ABSL_ASSIGN_OR_RETURN(const std::vector<uint8_t> data, Make("read the pipeline cache", [&] {
                            return context_.device->getPipelineCacheData(*context_.pipeline_cache);
                          }));
    // Written aside and renamed, since drivers trust a cache whose header is right. The suffix is random because
    // containers that share a volume also share process ids.
    const std::string temporary = absl::StrCat(cache_file_.string(), ".", std::random_device()());
    std::error_code error;
    std::filesystem::create_directories(cache_file_.parent_path(), error);
    std::ofstream file(temporary, std::ios::binary);
    file.write(reinterpret_cast<const char*>(data.data()), std::ssize(data));
    file.close();
    if (file && std::rename(temporary.c_str(), cache_file_.c_str()) == 0) return absl::OkStatus();
    const absl::Status failure = absl::ErrnoToStatus(errno, absl::StrCat("could not write ", cache_file_.string()));
    std::filesystem::remove(temporary, error);
    return failure;
  }

  absl::StatusOr<std::unique_ptr<Commands>> NewCommands(uint32_t lane) override {
    return Make("create a command list",
                [&] { return MakeCommands(context_, context_.queues[lane % context_.queues.size()]); });
  }

 private:
  template <typename Body>
  static absl::StatusOr<std::invoke_result_t<Body>> Make(std::string_view action, Body body) {
    return Guarded(action, [&] { return absl::StatusOr<std::invoke_result_t<Body>>(body()); });
  }

  Context context_;
  std::filesystem::path cache_file_;
  std::mutex cache_mutex_;
};

struct Survey {
  std::unique_ptr<Instance> instance;
  std::vector<PhysicalDevice> devices;
};

// A machine without a working driver has no devices, which is not an error yet.
Survey TakeSurvey() {
  try {
    auto instance = std::make_unique<Instance>();
    std::vector<PhysicalDevice> devices = SurveyDevices(*instance);
    return {std::move(instance), std::move(devices)};
  } catch (const vk::IncompatibleDriverError&) {
    return {};
  } catch (const vk::InitializationFailedError&) {
    return {};
  }
}

}  // namespace

absl::StatusOr<std::vector<DeviceInfo>> ListDevices() {
  return Guarded("list the Vulkan devices", []() -> absl::StatusOr<std::vector<DeviceInfo>> {
    const Survey survey = TakeSurvey();
    std::vector<DeviceInfo> devices;
    std::ranges::transform(survey.devices, std::back_inserter(devices), &PhysicalDevice::info);
    return devices;
  });
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& choice, const std::string& pipeline_cache) {
  return Guarded("open the Vulkan device", [&]() -> absl::StatusOr<std::unique_ptr<Device>> {
    Survey survey = TakeSurvey();
    ABSL_ASSIGN_OR_RETURN(PhysicalDevice physical, ChooseDevice(survey.devices, choice));
    return std::make_unique<VulkanDevice>(std::move(survey.instance), std::move(physical), pipeline_cache);
  });
}

}  // namespace quern::gpu
