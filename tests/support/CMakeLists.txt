add_library(quern_test_support STATIC cpu_engine.cc files.cc server_process.cc)
set_source_files_properties(files.cc PROPERTIES
  COMPILE_DEFINITIONS QUERN_SOURCE_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(quern_test_support PUBLIC quern_formats absl::check absl::synchronization GTest::gmock_main)
