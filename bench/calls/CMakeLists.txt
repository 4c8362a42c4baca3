add_executable(quern-ggml-calls layer_model.cc main.cc rpc_ffn.cc rpc_server.cc)
target_link_libraries(quern-ggml-calls PRIVATE quern_load quern_ggml CLI11::CLI11)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

configure_file(quern-call-bench ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} COPYONLY)
configure_file(${PROJECT_SOURCE_DIR}/scripts/start-server.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} COPYONLY)
