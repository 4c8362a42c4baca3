set(QUERN_GGML_DIR "" CACHE PATH "An install prefix of ggml to compare against")

if(QUERN_GGML_DIR)
  add_subdirectory(ggml)
  add_subdirectory(calls)
endif()
add_subdirectory(kernels)
