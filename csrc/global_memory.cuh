// Copies a tile between global and shared memory, applying the dtype cast, the zero padding and the stride.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "tile.cuh"

namespace sinbasis {

// The region of a global array that a tile holds.
struct Region {
  int64_t sample;
  int channel, first_column, column_count;
  const RowIndex* row_indices;  // of each tile row in the array
};

// One thread's access: its address in the tile, and its index along each axis of the plane.
struct Access {
  Complex* shared_ptr;
  int index0, index1, index2;
};

// Calls consume(access, fetch(access)) for every access of the tile. A thread stays in one column, and issues
// DEPTH fetches before it consumes the first.
//
// If an access holds N complex numbers, 16 threads cover N rows of 16 columns. That is 64 or 128 contiguous
// bytes in each row, and with the odd pitch each of the N shared-memory accesses hits 16 different banks.
template <int N, int DEPTH, class Fetch, class Consume>
__device__ __forceinline__ void for_each_access(const Tile& tile, const GlobalArray& array,
                                                const Region& region, Fetch fetch, Consume consume) {
  const int lane_offset = threadIdx.x % LANE_COUNT * N, row_step = tile.band_count * N;
  const int signal_row_length = array.signal_row_length;
#pragma unroll 1
  for (int task = threadIdx.x / LANE_COUNT; task < tile.band_count * tile.column_group_count.value;
       task += blockDim.x / LANE_COUNT) {
    const auto [band, column_group] = divmod(task, tile.column_group_count);
    const int column = column_group * LANE_COUNT + lane_offset % LANE_COUNT;
    if (column >= region.column_count) continue;
    const int element = (N > 1 || array.is_packed ? 2 : 1) * (region.first_column + column);
    const auto make_access = [&](int row) {
      const RowIndex index = region.row_indices[min(row, tile.row_count - 1)];
      return Access{shared_memory + row * tile.pitch + column, index.axis0,
                    signal_row_length ? 0 : index.axis1, index.axis1 * signal_row_length + element};
    };
#pragma unroll 1
    for (int row = band * N + lane_offset / LANE_COUNT; row < tile.row_count; row += DEPTH * row_step) {
      Access accesses[DEPTH];
      decltype(fetch(Access{})) fetched[DEPTH];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) fetched[i] = fetch(accesses[i] = make_access(row + i * row_step));
#pragma unroll
      for (int i = 0; i < DEPTH; ++i)
        if (row + i * row_step < tile.row_count) consume(accesses[i], fetched[i]);
    }
  }
}

// `part` is 0 for the element that holds the real part, and 1 for the one that holds the imaginary part.
__device__ inline bool is_in_bounds(const GlobalArray& array, const Access& access, int part = 0) {
  return (access.index0 < array.size[0]) & (access.index1 < array.size[1]) &
         (access.index2 + part < array.size[2]);
}

// 32-bit offsets suffice, because a plane of a vectorized array has fewer than 2³¹ elements.
template <class T>
__device__ inline uint4* get_vector_ptr(T* plane, const GlobalArray& array, const Access& access) {
  return reinterpret_cast<uint4*>(
      plane + (access.index0 * int(array.stride[0]) + access.index1 * int(array.stride[1]) + access.index2));
}

// Returns the address of the real (`part` 0) or imaginary (`part` 1) element, or null if it is not stored.
template <class T>
__device__ __forceinline__ T* get_element_ptr(T* plane, const GlobalArray& array, const Access& access,
                                              int part) {
  const DivmodResult i = divmod(access.index0, array.step[0]), j = divmod(access.index1, array.step[1]);
  const DivmodResult k = divmod(access.index2 + part, array.step[2]);
  if (!is_in_bounds(array, access, part) || (i.remainder | j.remainder | k.remainder) ||
      (part && !array.is_packed))
    return nullptr;
  return plane + i.quotient * array.stride[0] + j.quotient * array.stride[1] + k.quotient * array.stride[2];
}

// Calls body(plane) with a pointer of the array's dtype to the region's plane.
template <class Body>
__device__ __forceinline__ void dispatch_dtype(const GlobalArray& array, const Region& region, Body body) {
  const int64_t offset = region.sample * array.batch_stride + region.channel * array.channel_stride;
  if (array.dtype == Dtype::float32) body(static_cast<float*>(array.data) + offset);
  else if (array.dtype == Dtype::float16) body(static_cast<__half*>(array.data) + offset);
  else body(static_cast<__nv_bfloat16*>(array.data) + offset);
}

// The elements of one 16-byte access.
template <class T>
struct Vector {
  static constexpr int PAIR_COUNT = 8 / sizeof(T);
  T pairs[PAIR_COUNT][2];
};

template <class T>
__device__ __forceinline__ void load_from_plane(const Tile& tile, const GlobalArray& array,
                                                const Region& region, T* plane) {
  if (array.is_vectorized) {
    // No element is read twice, so streaming loads leave the L2 cache to the results.
    const auto fetch = [&](Access access) {
      return is_in_bounds(array, access) ? __ldcs(get_vector_ptr(plane, array, access)) : uint4{};
    };
    for_each_access<Vector<T>::PAIR_COUNT, 4>(tile, array, region, fetch, [](Access access, uint4 bits) {
      Vector<T> vector;
      memcpy(static_cast<void*>(&vector), &bits, sizeof bits);
#pragma unroll
      for (int i = 0; i < vector.PAIR_COUNT; ++i)
        access.shared_ptr[i] = {float(vector.pairs[i][0]), float(vector.pairs[i][1])};
    });
  } else {
    struct Pair {
      T re, im;
    };
    const auto fetch = [&](Access access) {
      const T *re = get_element_ptr(plane, array, access, 0), *im = get_element_ptr(plane, array, access, 1);
      return Pair{re ? *re : T(0.0f), im ? *im : T(0.0f)};
    };
    for_each_access<1, 4>(tile, array, region, fetch,
                          [](Access access, Pair z) { *access.shared_ptr = {float(z.re), float(z.im)}; });
  }
}

template <class T>
__device__ __forceinline__ void store_to_plane(const Tile& tile, const GlobalArray& array,
                                               const Region& region, T* plane) {
  const auto fetch = [&](Access access) { return is_in_bounds(array, access); };
  if (array.is_vectorized) {
    for_each_access<Vector<T>::PAIR_COUNT, 2>(tile, array, region, fetch, [&](Access access, bool is_valid) {
      Vector<T> vector;
#pragma unroll
      for (int i = 0; i < vector.PAIR_COUNT; ++i) {
        const Complex z = access.shared_ptr[i];
        vector.pairs[i][0] = T(z.re), vector.pairs[i][1] = T(z.im);
      }
      uint4 bits;
      memcpy(&bits, &vector, sizeof bits);
      if (is_valid) *get_vector_ptr(plane, array, access) = bits;
    });
  } else {
    for_each_access<1, 1>(tile, array, region, fetch, [&](Access access, bool is_valid) {
      if (!is_valid) return;
      const Complex z = *access.shared_ptr;
      if (T* re = get_element_ptr(plane, array, access, 0)) *re = T(z.re);
      if (T* im = get_element_ptr(plane, array, access, 1)) *im = T(z.im);
    });
  }
}

__device__ __forceinline__ void load_tile(const Tile& tile, const GlobalArray& array, const Region& region) {
  dispatch_dtype(array, region, [&](auto* plane) { load_from_plane(tile, array, region, plane); });
}

__device__ __forceinline__ void store_tile(const Tile& tile, const GlobalArray& array, const Region& region) {
  dispatch_dtype(array, region, [&](auto* plane) { store_to_plane(tile, array, region, plane); });
}

}  // namespace sinbasis
