#pragma once

#include "kernels/vulkan/api.h"

namespace quern::gpu {

// Sees the system's drivers, and the lavapipe that lies among the program's own libraries. If a validation layer is
// active, any message from it aborts the process. Throws as Vulkan-Hpp does.
class Instance {
 public:
  Instance();

  vk::Instance get() const { return *instance_; }
  // The loader exports core functions only; those of extensions are called through this.
  const vk::detail::DispatchLoaderDynamic& extensions() const { return extensions_; }

 private:
  vk::UniqueInstance instance_;
  vk::detail::DispatchLoaderDynamic extensions_;
  vk::UniqueHandle<vk::DebugUtilsMessengerEXT, vk::detail::DispatchLoaderDynamic> messenger_;
};

}  // namespace quern::gpu
