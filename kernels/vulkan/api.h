// Vulkan-Hpp as this folder uses it. Its exceptions end here: Guarded is the one place where they become statuses.
#pragma once

#define VULKAN_HPP_NO_CONSTRUCTORS
#define VULKAN_HPP_NO_SETTERS
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <string_view>
#include <type_traits>
#include <vulkan/vulkan.hpp>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace quern::gpu {

inline constexpr uint32_t kApiVersion = VK_API_VERSION_1_3;

inline void Check(VkResult result, const char* call) { vk::detail::resultCheck(vk::Result{result}, call); }

// `body` returns a Status or a StatusOr.
template <typename Body>
std::invoke_result_t<Body> Guarded(std::string_view action, Body body) {
  try {
    return body();
  } catch (const vk::SystemError& error) {
    const std::string message = absl::StrCat("could not ", action, ": ", error.what());
    switch (static_cast<vk::Result>(error.code().value())) {
      case vk::Result::eErrorOutOfDeviceMemory:
      case vk::Result::eErrorOutOfHostMemory:
      case vk::Result::eErrorTooManyObjects:
        return absl::ResourceExhaustedError(message);
      case vk::Result::eErrorDeviceLost:
        return absl::UnavailableError(message);
      case vk::Result::eErrorInvalidExternalHandle:
        return absl::UnimplementedError(message);
      default:
        return absl::InternalError(message);
    }
  }
}

}  // namespace quern::gpu
