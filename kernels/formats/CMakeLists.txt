file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(quern_formats STATIC ${sources})
target_link_libraries(quern_formats PUBLIC absl::status absl::statusor absl::status_macros absl::strings absl::str_format)
# Loading a model spends its time in these loops, which GCC vectorizes only at this level.
set_source_files_properties(unpack.cc PROPERTIES COMPILE_OPTIONS -O3)
