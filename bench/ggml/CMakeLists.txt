find_library(ggml_base ggml-base PATHS ${QUERN_GGML_DIR}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(ggml_registry ggml PATHS ${QUERN_GGML_DIR}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(quern_ggml STATIC backend.cc)
target_include_directories(quern_ggml SYSTEM PUBLIC ${QUERN_GGML_DIR}/include)
target_link_libraries(quern_ggml PUBLIC ${ggml_registry} ${ggml_base} absl::status_macros absl::statusor absl::strings)
