// The parameters that the host passes to the kernels.
//
// Two adjacent real elements along the last axis are packed into one complex number, so a real plane is a
// complex array of half its width. An odd width is not packed, and its imaginary parts are zero. Every array
// has three spatial axes, of which the first may have length 1. A 1-D signal is reshaped into rows.
#pragma once

#include <cstdint>

namespace sinbasis {

// One shared-memory transaction serves 16 complex numbers, if their addresses differ modulo 16.
constexpr int LANE_COUNT = 16;
constexpr int WARP_SIZE = 32;
constexpr int MOMENT_COUNT = 8;  // the sums that determine one mode's gradient

// Divides integers below 2³¹ by `value` with one multiplication.
struct FastDivisor {
  int value, shift = 0;
  uint32_t multiplier;

  FastDivisor(int divisor = 1) : value(divisor) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    multiplier = uint32_t((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }
};

enum class Dtype { float32, float16, bfloat16 };

// Planes in global memory. They store every step-th element below `size`; all other elements read as zero.
struct GlobalArray {
  void* data;
  Dtype dtype;
  bool is_packed;         // whether a complex number is two adjacent elements
  bool is_vectorized;     // whether each row consists of aligned 16-byte vectors
  int signal_row_length;  // the elements in a row of a reshaped signal; 0 for any other array
  int size[3];
  FastDivisor step[3];
  int64_t batch_stride, channel_stride, stride[3];
};

// One stage of butterflies. Adjacent threads compute the same butterfly of adjacent lines.
struct FftStage {
  int radix;       // 1 denotes the four-step twiddle multiplication between a signal's columns and rows
  int item_count;  // the butterflies in a line, times padded_line_count
  int line_count;
  FastDivisor padded_line_count;       // line_count, rounded up to a multiple of LANE_COUNT
  FastDivisor point_distance;          // between a butterfly's points, in elements of the line
  int line_stride, point_stride;       // in bytes
  int twiddle_offset, twiddle_stride;  // of the twiddle factors in shared memory, in bytes
};

// An axis's length and its radices, in the order of the forward transform.
struct AxisFactors {
  int length = 1, stage_count = 0;
  int radices[6];
};

// The matrix that a block holds in shared memory. An odd pitch spreads each column over all banks.
struct Tile {
  int row_count, column_count, pitch;
  FastDivisor padded_row_count, column_group_count;
  int band_count;                       // the thread groups that share a column group in a load or a store
  AxisFactors height_axis, width_axis;  // of length 1 if the kernel does not transform that axis
  int stage_count;
  FftStage stages[13];
  // Offsets in shared memory, in complex numbers. The matrix is at offset 0.
  int height_twiddles_offset, width_twiddles_offset;
  int positions_offset;  // of the digit-reversed position of each frequency of width_axis
  int row_tables_offset, saved_spectrum_offset, end_offset;
};

// The parameters of fft_pass_kernel: a transform along axis 0 or 1. A tile spans that axis and a few columns.
struct PassParams {
  Tile tile;
  GlobalArray input, output;
  int axis;
  bool is_inverse;
  int column_count;       // of the array, in complex numbers
  int other_axis_length;  // of the outer axis that this pass does not transform
  int channel_count;
  int64_t item_count;
};

// A layer's filters: one row of packed modes for each channel, or a table over rfftn's half spectrum.
struct Filters {
  const float* values;
  int field_count;         // in a row of packed modes; a table ignores it
  bool log_parameterized;  // whether damping and diffusion are stored as logarithms
  const float* spacing;    // null for a spacing of 1
  bool has_spacing_per_sample;
};

// The parameters of filter_kernel: the transforms along the axes that no pass covers, the filter, and the
// inverse transforms. A tile holds complete rows or slices, together with those of the mirrored frequency.
struct FilterParams {
  Tile tile;
  // In the backward pass, `input` is the output's gradient and `saved_input` is the forward pass's input.
  GlobalArray input, output, saved_input;
  Filters filters;
  const float* bias;
  float* partials;        // partial sums of the filters' gradient
  float* plane_sums;      // the sum of each plane of `input`
  void* saved_spectrum;   // each block's spectrum of saved_input; null if that is in shared memory
  int rank, fft_size[3];  // of the real transform
  int outer_size[2];      // the length of each outer axis that a pass transforms, and 1 for any other
  bool is_packed;
  float scale;
  int threads_per_row;  // in the filter multiplication
  int tiles_per_plane, channel_count;
  int64_t item_count;
};

}  // namespace sinbasis
