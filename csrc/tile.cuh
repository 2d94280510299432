// A block's matrix in shared memory, and its in-place FFT.
//
// The forward stages decimate in frequency, and leave the spectrum in digit-reversed order. The same stages,
// transposed and in reverse order, take digit-reversed input, so no reordering step is needed. They still
// compute a forward DFT: the filter turns it into an inverse by swapping each frequency k with its mirror −k.
#pragma once

#include "butterflies.cuh"
#include "params.h"

namespace sinbasis {

extern __shared__ __align__(16) Complex shared_memory[];

struct DivmodResult {
  int quotient, remainder;
};

__device__ inline DivmodResult divmod(int n, const FastDivisor& divisor) {
  const int quotient = (__umulhi(n, divisor.multiplier) + n) >> divisor.shift;
  return {quotient, n - quotient * divisor.value};
}

// A row's indices along axes 0 and 1.
struct alignas(4) RowIndex {
  uint16_t axis0, axis1;
};
constexpr uint16_t INVALID_INDEX = 0xffff;

// Lookup tables in shared memory, with one entry for each row of the tile.
struct RowTables {
  RowIndex* indices;      // in the global arrays
  RowIndex* frequencies;  // after the transform
  int* mirror_rows;       // the row of the mirrored frequency, or −1 for an unused row

  __device__ explicit RowTables(const Tile& tile)
      : indices(reinterpret_cast<RowIndex*>(shared_memory + tile.row_tables_offset)),
        frequencies(indices + tile.row_count),
        mirror_rows(reinterpret_cast<int*>(frequencies + tile.row_count)) {}
};

// Returns the frequency at `position` of a digit-reversed spectrum.
__device__ inline int position_to_frequency(const AxisFactors& axis, int position) {
  int k = 0;
#pragma unroll 1
  for (int s = axis.stage_count - 1; s >= 0; --s) {
    k = k * axis.radices[s] + position % axis.radices[s];
    position /= axis.radices[s];
  }
  return k;
}

// Returns the position of frequency k in a digit-reversed spectrum.
__device__ inline int frequency_to_position(const AxisFactors& axis, int k) {
  int position = 0;
#pragma unroll 1
  for (int s = 0; s < axis.stage_count; ++s) {
    position = position * axis.radices[s] + k % axis.radices[s];
    k /= axis.radices[s];
  }
  return position;
}

__device__ inline void fill_twiddles(int offset, int n) {
#pragma unroll 1
  for (int k = threadIdx.x; k < n; k += blockDim.x) shared_memory[offset + k] = compute_twiddle(k, n);
}

// Byte offsets save one shift for each access.
__device__ inline Complex& get_shared(int byte_offset) {
  return *reinterpret_cast<Complex*>(reinterpret_cast<char*>(shared_memory) + byte_offset);
}

// Whether a stage multiplies by its twiddle factors before or after the butterfly.
enum TwiddleMode { NONE, BEFORE, AFTER };

template <int RADIX, TwiddleMode MODE>
__device__ __forceinline__ void compute_butterflies(const FftStage& stage) {
  const int stride = (MODE == NONE ? 1 : stage.point_distance.value) * stage.point_stride;
#pragma unroll 1
  for (int item = threadIdx.x; item < stage.item_count; item += blockDim.x) {
    const auto [butterfly, line] = divmod(item, stage.padded_line_count);
    if (line >= stage.line_count) continue;
    const auto [group, position] =
        MODE == NONE ? DivmodResult{butterfly, 0} : divmod(butterfly, stage.point_distance);
    const int offset = line * stage.line_stride + position * stage.point_stride + group * (RADIX * stride);
    const int twiddle_stride = position * stage.twiddle_stride;
    Complex v[RADIX];
#pragma unroll
    for (int j = 0; j < RADIX; ++j) {
      v[j] = get_shared(offset + j * stride);
      if (MODE == BEFORE && j) v[j] = v[j] * get_shared(stage.twiddle_offset + j * twiddle_stride);
    }
    compute_dft(v);
#pragma unroll
    for (int j = 1; j < RADIX; ++j)
      if (MODE == AFTER) v[j] = v[j] * get_shared(stage.twiddle_offset + j * twiddle_stride);
#pragma unroll
    for (int j = 0; j < RADIX; ++j) get_shared(offset + j * stride) = v[j];
  }
}

// Multiplies by the twiddle factors of the four-step FFT, which combine the column and row transforms of a
// reshaped signal into one transform of the signal. stage.point_distance holds the signal's complex length.
__device__ inline void apply_four_step_twiddles(const Tile& tile, const FftStage& stage) {
  const int length = stage.point_distance.value;
  const float angle = -2.0f / length;
#pragma unroll 1
  for (int item = threadIdx.x; item < stage.item_count; item += blockDim.x) {
    const auto [column, row] = divmod(item, stage.padded_line_count);
    if (row >= stage.line_count) continue;
    Complex& z = shared_memory[row * tile.pitch + column];
    z = z * exp_i_pi(angle * to_signed_frequency(RowTables(tile).frequencies[row].axis1 * column, length));
  }
}

using Radices = std::integer_sequence<int, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16>;

template <TwiddleMode MODE, int... RADIX>
__device__ __forceinline__ void dispatch_radix(const FftStage& stage, std::integer_sequence<int, RADIX...>) {
  ((stage.radix == RADIX && (compute_butterflies<RADIX, MODE>(stage), true)) || ...);
}

// Runs all stages of the tile, with a barrier before the first and after each.
__device__ __forceinline__ void transform_tile(const Tile& tile, bool is_inverse) {
  __syncthreads();
#pragma unroll 1
  for (int s = 0; s < tile.stage_count; ++s) {
    const FftStage stage = tile.stages[is_inverse ? tile.stage_count - 1 - s : s];
    if (stage.radix == 1) apply_four_step_twiddles(tile, stage);
    else if (stage.point_distance.value == 1) dispatch_radix<NONE>(stage, Radices{});
    else if (is_inverse) dispatch_radix<BEFORE>(stage, Radices{});
    else dispatch_radix<AFTER>(stage, Radices{});
    __syncthreads();
  }
}

}  // namespace sinbasis
