add_library(quern_client STATIC
  admin.cc channel.cc client.cc grpc_transport.cc messages.cc parts.cc shm_session.cc shm_transport.cc transport.cc
  upload.cc worker.cc)
target_link_libraries(quern_client
  PUBLIC quern_formats absl::any_invocable absl::inlined_vector absl::time
  PRIVATE quern_wire absl::btree absl::cord absl::flat_hash_map absl::flat_hash_set absl::synchronization Threads::Threads)

add_library(quern_load STATIC load/generator.cc load/report.cc load/synthetic_model.cc load/workload.cc)
target_link_libraries(quern_load PUBLIC quern_client PRIVATE quern_wire absl::synchronization)

add_library(quern_npy STATIC cli/npy.cc)
target_link_libraries(quern_npy PUBLIC quern_formats)

add_executable(quern cli/bench.cc cli/compute.cc cli/main.cc cli/models.cc)
target_compile_definitions(quern PRIVATE QUERN_VERSION="${PROJECT_VERSION}")
target_link_libraries(quern PRIVATE
  quern_load quern_npy quern_wire absl::log_globals absl::random_random CLI11::CLI11 nlohmann_json::nlohmann_json)
# Parsing flags needs no speed, and optimizing CLI11 is most of this file's compile time.
set_source_files_properties(cli/main.cc PROPERTIES COMPILE_OPTIONS -O0)
