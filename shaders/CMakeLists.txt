find_program(GLSLANG glslang REQUIRED)

set(arrays)
foreach(name IN ITEMS vector tiled coopmat coopmat_staged coopmat_int8 coopmat2 inputs outputs probe_matrix
                      probe_subnormals)
  set(array ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(
    OUTPUT ${array}
    COMMAND ${GLSLANG} --quiet --target-env vulkan1.3 -g0 -x --depfile ${array}.d -o ${array}
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.comp
    DEPENDS ${name}.comp
    DEPFILE ${array}.d
    COMMENT "Compiling ${name}.comp")
  list(APPEND arrays ${array})
endforeach()

add_library(quern_shaders STATIC spirv.cc ${arrays})
target_include_directories(quern_shaders SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
