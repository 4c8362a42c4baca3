find_package(prometheus-cpp CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)

# Everything but the program, so that tests can run a server on an engine of their own.
add_library(quern_serving STATIC
  metrics.cc server.cc
  models/model.cc models/model_builder.cc models/model_file.cc models/model_store.cc models/upload.cc
  requests/frontend.cc requests/messages.cc requests/validator.cc
  rpc/admin_service.cc rpc/compute_service.cc rpc/grpc_server.cc rpc/health_service.cc rpc/model_messages.cc
  rpc/poller.cc rpc/rpc.cc
  scheduling/fair_queue.cc scheduling/scheduler.cc
  shm/client_memory.cc shm/session.cc shm/session_thread.cc shm/shm_server.cc)
target_link_libraries(quern_serving
  PUBLIC quern_engine quern_wire absl::cord absl::flat_hash_map absl::synchronization Threads::Threads
  PRIVATE absl::check absl::flat_hash_set gRPC::grpc++_reflection prometheus-cpp::pull re2::re2
          utf8_range::utf8_validity)
set_source_files_properties(flags.cc metrics.cc rpc/compute_service.cc PROPERTIES
  COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")

add_executable(quern-server flags.cc main.cc)
target_link_libraries(quern-server PRIVATE quern_serving absl::log_globals absl::log_initialize CLI11::CLI11)
