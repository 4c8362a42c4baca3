add_library(quern_test_support STATIC files.cc)
set_source_files_properties(files.cc PROPERTIES
  COMPILE_DEFINITIONS QUERN_SOURCE_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(quern_test_support PUBLIC quern_formats absl::check GTest::gmock_main)
