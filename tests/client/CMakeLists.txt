add_executable(npy_test npy_test.cc)
target_link_libraries(npy_test PRIVATE quern_npy quern_test_support)
add_test(NAME npy_test COMMAND npy_test)

add_executable(client_test calls_test.cc command_test.cc fixture.cc models_test.cc)
target_link_libraries(client_test PRIVATE quern_load quern_npy quern_wire quern_test_support nlohmann_json::nlohmann_json)
add_dependencies(client_test quern quern-server)
quern_add_gpu_test(client_test)

# Again as in a host that calls KeepGrpcOnPollingThreads, where nothing watches an idle connection, and with both ends
# polling as they do on a large machine.
quern_add_gpu_test(client_test_on_polling_threads PROGRAM client_test --gtest_filter=Calls.*
  ENVIRONMENT QUERN_TEST_POLLING_THREADS=1 QUERN_POLL_US=200 QUERN_NETWORK_THREADS=3)
