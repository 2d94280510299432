# The CUDA extension, sinbasis_kernels._cuda. setup.py runs this build. To run it directly:
#   cmake -G Ninja -B build/cuda && cmake --build build/cuda && cmake --install build/cuda --prefix .
cmake_minimum_required(VERSION 3.24)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(sinbasis LANGUAGES CXX CUDA)

include(csrc/cmake/architectures.cmake)
include(csrc/cmake/pybind11.cmake)

pybind11_add_module(_cuda NO_EXTRAS csrc/module.cpp csrc/plan.cu)
select_architectures(architectures)
message(STATUS "sinbasis: compiling for ${architectures}")
set_target_properties(_cuda PROPERTIES
  CXX_STANDARD 17
  CUDA_STANDARD 17
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static)  # independent of the CUDA runtime that torch ships

# One nvcc command compiles all architectures, in its own threads. A count of 0 uses every core.
set(thread_count 0)
if("$ENV{MAX_JOBS}")
  set(thread_count $ENV{MAX_JOBS})
endif()
# Flushing denormals (below 1e-38) to zero saves four instructions in each reciprocal.
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=${thread_count};--ftz=true;--resource-usage>")
install(TARGETS _cuda DESTINATION sinbasis_kernels)
