#include "kernels/vulkan/instance.h"

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace quern::gpu {
namespace {

VKAPI_ATTR vk::Bool32 VKAPI_CALL Abort(vk::DebugUtilsMessageSeverityFlagBitsEXT, vk::DebugUtilsMessageTypeFlagsEXT,
                                       const vk::DebugUtilsMessengerCallbackDataEXT* data, void*) {
  std::fprintf(stderr, "Vulkan validation: %s\n", data->pMessage);
  std::abort();
}

// A lavapipe from conda-forge or from our archive has no manifest where the loader looks, but it is on the run path.
vk::PFN_GetInstanceProcAddrLUNARG BundledLavapipe() {
  static void* const library = dlopen("libvulkan_lvp.so", RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<vk::PFN_GetInstanceProcAddrLUNARG>(library ? dlsym(library, "vk_icdGetInstanceProcAddr")
                                                                     : nullptr);
}

}  // namespace

Instance::Instance() {
  const vk::DirectDriverLoadingInfoLUNARG lavapipe{.pfnGetInstanceProcAddr = BundledLavapipe()};
  const bool bundled = lavapipe.pfnGetInstanceProcAddr != nullptr;
  const vk::DirectDriverLoadingListLUNARG drivers{
      .mode = vk::DirectDriverLoadingModeLUNARG::eInclusive, .driverCount = 1, .pDrivers = &lavapipe};
  const std::array names = {vk::EXTDebugUtilsExtensionName, vk::LUNARGDirectDriverLoadingExtensionName};
  const vk::ApplicationInfo application{.pApplicationName = "quern", .apiVersion = kApiVersion};
  instance_ = vk::createInstanceUnique({.pNext = bundled ? &drivers : nullptr,
                                        .pApplicationInfo = &application,
                                        .enabledExtensionCount = bundled ? 2U : 1U,
                                        .ppEnabledExtensionNames = names.data()});
  extensions_.init(*instance_, vkGetInstanceProcAddr);

  using Severity = vk::DebugUtilsMessageSeverityFlagBitsEXT;
  using Type = vk::DebugUtilsMessageTypeFlagBitsEXT;
  messenger_ = instance_->createDebugUtilsMessengerEXTUnique({.messageSeverity = Severity::eWarning | Severity::eError,
                                                              .messageType = Type::eValidation | Type::ePerformance,
                                                              .pfnUserCallback = Abort},
                                                             nullptr, extensions_);
}

}  // namespace quern::gpu
