find_package(GTest CONFIG REQUIRED)

# A test program that uses a Vulkan device, itself or through a server. It runs under the validation layer, any message
# from which aborts the process. Further arguments are the program's.
find_path(QUERN_LAYER_DIR VkLayer_khronos_validation.json PATH_SUFFIXES share/vulkan/explicit_layer.d REQUIRED)
function(quern_add_gpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "PROGRAM" "ENVIRONMENT")
  if(NOT test_PROGRAM)
    set(test_PROGRAM ${name})
  endif()
  add_test(NAME ${name} COMMAND ${test_PROGRAM} ${test_UNPARSED_ARGUMENTS})
  set_property(TEST ${name} PROPERTY ENVIRONMENT VK_ADD_LAYER_PATH=${QUERN_LAYER_DIR}
    VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_VALIDATE_SYNC=1 ${test_ENVIRONMENT})
endfunction()

add_subdirectory(support)
add_subdirectory(formats)
add_subdirectory(kernels)
add_subdirectory(client)
add_subdirectory(server)
