# Written by iree_spv. An application adds this folder, and links to the target NAME.
cmake_minimum_required(VERSION 3.16)
project(NAME C)

# If CMake does not find Vulkan, the compiler's own search paths may still have it.
find_package(Vulkan QUIET)

add_library(NAME STATIC
  NAME_binding.c NAME_device.c NAME_error.c NAME_image.c NAME_model.c NAME_package.c
  NAME_record.c NAME_sizes.c NAME_tables.c)
set_target_properties(NAME PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(NAME PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
if(Vulkan_INCLUDE_DIR)
  target_include_directories(NAME SYSTEM PUBLIC "${Vulkan_INCLUDE_DIR}")
endif()

# Only the example links to Vulkan's loader. As part of another project it is built on request.
add_executable(NAME_example NAME_example.c)
set_target_properties(NAME_example PROPERTIES C_STANDARD 99)
if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set_target_properties(NAME_example PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
target_compile_definitions(NAME_example PRIVATE
  "WEIGHTS_PATH=\"${CMAKE_CURRENT_SOURCE_DIR}/weights.bin\"")
if(Vulkan_FOUND)
  target_link_libraries(NAME_example PRIVATE NAME Vulkan::Vulkan)
else()
  target_link_libraries(NAME_example PRIVATE NAME vulkan)
endif()
