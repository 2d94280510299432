// A mock of CUDA's header, so that a host compiler builds csrc/ unchanged. Each CUDA thread is a host thread.
// A launch runs its blocks sequentially, and returns when all have finished.
#pragma once

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <barrier>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <numbers>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n)
#define __shared__

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulation {

// The device index selects a GPU: an H100, one with 99 KB of shared memory, or one with 12 KB, on which even
// small inputs need passes. Each has two SMs, so that a block processes several work items.
constexpr int MAX_SHARED_BYTES[] = {232448, 101376, 12288}, MAX_THREADS_PER_BLOCK[] = {512, 512, 96};
constexpr int SM_COUNT = 2;
inline int device;
extern char shared_buffer[MAX_SHARED_BYTES[0]];

struct Warp {
  std::barrier<> barrier{32};
  float buffers[2][32];  // double-buffered, so that each shuffle needs only one barrier
};
inline std::barrier<>* block_barrier;
inline thread_local Warp* warp;
inline thread_local int buffer_index;

}  // namespace emulation

inline void __syncthreads() { emulation::block_barrier->arrive_and_wait(); }

inline float __shfl_xor_sync(unsigned, float value, int lane_mask) {
  float* buffer = emulation::warp->buffers[emulation::buffer_index ^= 1];
  buffer[threadIdx.x % 32] = value;
  emulation::warp->barrier.arrive_and_wait();
  return buffer[threadIdx.x % 32 ^ lane_mask];
}

using std::abs, std::min;
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline uint4 __ldcs(const uint4* address) { return *address; }

// These two functions have an error of up to 1 ulp, which CUDA's accuracy bounds permit.
inline float __fdividef(float a, float b) { return std::nextafter(a / b, 0.0f); }
inline void sincospif(float x, float* sine, float* cosine) {
  const auto round_toward_zero = [](double exact) {
    const float nearest = float(exact);
    return std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
  };
  *sine = round_toward_zero(std::sin(std::numbers::pi * x));
  *cosine = round_toward_zero(std::cos(std::numbers::pi * x));
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

inline cudaError_t cudaSetDevice(int device) {
  if (device >= std::ssize(emulation::MAX_SHARED_BYTES)) return cudaErrorInvalidDevice;
  emulation::device = device;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? emulation::SM_COUNT
                                                       : emulation::MAX_SHARED_BYTES[device];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}

struct cudaFuncAttributes {
  int maxThreadsPerBlock;
};
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  attributes->maxThreadsPerBlock = emulation::MAX_THREADS_PER_BLOCK[emulation::device];
  return cudaSuccess;
}

// Assumes 128 registers for each thread.
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, Kernel, int thread_count,
                                                          size_t shared_bytes) {
  const int max_shared_bytes = emulation::MAX_SHARED_BYTES[emulation::device];
  *block_count = std::min<int>(512 / thread_count, (max_shared_bytes + 1024) / (shared_bytes + 1024));
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  using namespace emulation;
  const size_t shared_bytes = config->dynamicSmemBytes;
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (!gridDim.x || !blockDim.x || blockDim.x % 32 || shared_bytes > size_t(MAX_SHARED_BYTES[device]))
    return cudaErrorInvalidValue;
  std::barrier<> barrier(blockDim.x);
  std::deque<Warp> warps(blockDim.x / 32);
  block_barrier = &barrier;
  ASAN_POISON_MEMORY_REGION(shared_buffer + shared_bytes, sizeof shared_buffer - shared_bytes);
  {
    std::vector<std::jthread> threads;
    for (unsigned thread_index = 0; thread_index < blockDim.x; ++thread_index)
      threads.emplace_back([&, thread_index] {
        threadIdx = thread_index, warp = &warps[thread_index / 32];
        for (blockIdx = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
          // Uninitialized shared memory reads as NaN, or as an index of −1.
          if (thread_index == 0) std::memset(shared_buffer, 0xff, shared_bytes);
          __syncthreads();
          kernel(params);
          __syncthreads();
        }
      });
  }
  ASAN_UNPOISON_MEMORY_REGION(shared_buffer, sizeof shared_buffer);
  return cudaSuccess;
}
