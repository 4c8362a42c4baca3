add_executable(scheduler_test scheduler_test.cc)
target_link_libraries(scheduler_test PRIVATE quern_serving quern_test_support)
add_test(NAME scheduler_test COMMAND scheduler_test)

add_library(quern_raw_client STATIC raw_client.cc)
target_link_libraries(quern_raw_client PUBLIC quern_wire quern_test_support)

# A server in the test's own process, on a CPU engine that the test can hold busy or make fail.
add_executable(service_test admin_test.cc compute_test.cc service_fixture.cc shared_memory_test.cc)
target_link_libraries(service_test PRIVATE quern_serving quern_raw_client)
add_test(NAME service_test COMMAND service_test)

# The real program on a real device.
add_executable(server_test program_test.cc results_test.cc)
target_link_libraries(server_test PRIVATE quern_raw_client)
add_dependencies(server_test quern-server)
quern_add_gpu_test(server_test)
