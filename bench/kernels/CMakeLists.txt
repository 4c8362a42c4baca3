add_executable(quern-kernel-bench cells.cc chart.cc main.cc quern_runner.cc report.cc sweep.cc workload.cc)
target_link_libraries(quern-kernel-bench PRIVATE quern_engine CLI11::CLI11 nlohmann_json::nlohmann_json absl::check)

if(TARGET quern_ggml)
  target_sources(quern-kernel-bench PRIVATE ggml_peer.cc)
  target_link_libraries(quern-kernel-bench PRIVATE quern_ggml)
else()
  target_sources(quern-kernel-bench PRIVATE no_peer.cc)
endif()
