# Written by iree_spv. It needs Vulkan's headers to build, and finds the loader as it starts.
cmake_minimum_required(VERSION 3.16)
project(spv-agent C)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_executable(spv-agent
  agent_device.c agent_main.c agent_messages.c agent_models.c agent_runs.c agent_tables.c
  NAME_binding.c NAME_device.c NAME_error.c NAME_image.c NAME_model.c NAME_record.c
  NAME_sizes.c)
set_target_properties(spv-agent PROPERTIES C_STANDARD 99)
target_link_libraries(spv-agent PRIVATE ${CMAKE_DL_LIBS})

# If CMake does not find the headers, the compiler's own search paths may still have them.
find_path(Vulkan_INCLUDE_DIR vulkan/vulkan_core.h HINTS "$ENV{VULKAN_SDK}/include")
if(Vulkan_INCLUDE_DIR)
  target_include_directories(spv-agent SYSTEM PRIVATE "${Vulkan_INCLUDE_DIR}")
endif()
