find_package(Vulkan REQUIRED)

add_library(quern_vulkan STATIC allocator.cc buffer.cc commands.cc device.cc instance.cc physical_device.cc)
target_link_libraries(quern_vulkan
  PUBLIC absl::status absl::statusor absl::time
  PRIVATE Vulkan::Vulkan absl::status_macros absl::str_format absl::strings ${CMAKE_DL_LIBS})
