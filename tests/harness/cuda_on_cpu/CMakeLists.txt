# Builds the extension for host threads: without instrumentation, and with each sanitizer.
cmake_minimum_required(VERSION 3.24)
project(cuda_on_cpu LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(csrc ${PROJECT_SOURCE_DIR}/../../../csrc)
include(${csrc}/cmake/pybind11.cmake)
include_directories(${PROJECT_SOURCE_DIR} ${csrc})

add_library(bindings OBJECT ${csrc}/module.cpp)
target_link_libraries(bindings PRIVATE pybind11::module)
set_target_properties(bindings PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# Each variant's compiler and linker flags.
set(uninstrumented -O1)
set(address -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
set(thread -O0 -g1 -fsanitize=thread)
foreach(variant IN ITEMS uninstrumented address thread)
  add_library(${variant} MODULE kernels.cpp $<TARGET_OBJECTS:bindings>)
  set_target_properties(${variant} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${variant} PRIVATE ${${variant}}
    -fno-strict-aliasing -Wall -Wno-unknown-pragmas)
  target_link_options(${variant} PRIVATE ${${variant}} -pthread)
endforeach()
