add_executable(gguf_test gguf_test.cc)
target_link_libraries(gguf_test PRIVATE quern_test_support)
add_test(NAME gguf_test COMMAND gguf_test)
