add_library(quern_kernel_rig STATIC rig.cc)
target_link_libraries(quern_kernel_rig PUBLIC quern_engine quern_test_support)

add_executable(host_side_test decode_test.cc planner_test.cc)
target_link_libraries(host_side_test PRIVATE quern_kernel_rig)
add_test(NAME host_side_test COMMAND host_side_test)

add_executable(kernels_test types_test.cc shapes_test.cc numerics_test.cc ffn_test.cc device_test.cc)
target_link_libraries(kernels_test PRIVATE quern_kernel_rig)

# Compiling shaders for lavapipe takes most of the time, so the types are spread over two processes.
foreach(shard 0 1)
  quern_add_gpu_test(kernels_test_types_${shard} PROGRAM kernels_test --gtest_filter=*TypeTest*
    ENVIRONMENT GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard})
endforeach()
quern_add_gpu_test(kernels_test --gtest_filter=-*TypeTest*)
foreach(bits 128 512)
  math(EXPR lanes "${bits} / 32")
  quern_add_gpu_test(kernels_test_subgroups_of_${lanes} PROGRAM kernels_test --gtest_filter=*SubgroupTest*
    ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=${bits})
endforeach()
