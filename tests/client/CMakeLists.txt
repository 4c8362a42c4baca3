add_executable(npy_test npy_test.cc)
target_link_libraries(npy_test PRIVATE quern_npy quern_test_support)
add_test(NAME npy_test COMMAND npy_test)
