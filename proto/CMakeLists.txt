# The generated code is included as "quern/v1/compute.pb.h". SYSTEM keeps our warnings and lint out of it.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_library(quern_proto STATIC
  grpc/health/v1/health.proto quern/v1/admin.proto quern/v1/compute.proto quern/v1/model.proto)
protobuf_generate(TARGET quern_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} PROTOC_OUT_DIR ${generated})
protobuf_generate(TARGET quern_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} PROTOC_OUT_DIR ${generated}
  PROTOS grpc/health/v1/health.proto quern/v1/admin.proto quern/v1/compute.proto
  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_include_directories(quern_proto SYSTEM PUBLIC ${generated})
target_compile_options(quern_proto PRIVATE -w)
target_link_libraries(quern_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

# What the server and its clients must agree on, beyond the messages.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(quern_wire STATIC conversions.cc digest.cc tuning.cc)
target_include_directories(quern_wire SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(quern_wire PUBLIC quern_proto quern_formats)
