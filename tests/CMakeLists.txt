find_package(GTest CONFIG REQUIRED)

add_subdirectory(support)
add_subdirectory(formats)
add_subdirectory(client)
