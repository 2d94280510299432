// The two kernels. Both are persistent: a block loops over work items, so it fills its lookup tables once.
//
// N is the batch size and M the channel count. Spatial shapes have three axes, as params.h describes.
#pragma once

#include "filters.cuh"
#include "global_memory.cuh"

namespace sinbasis {

// Computes the unnormalized DFT along outer axis 0 or 1, whose length is n = tile.row_count:
//
//   output[k] = Σ_j input[j] · exp(−2πi · jk / n)
//
// An inverse pass has the same equation, because filter_kernel has already mirrored and scaled the spectrum.
//
// Shapes: input and output are complex, (N, M, n, other_axis_length, column_count) for axis 0 and
//   (N, M, other_axis_length, n, column_count) for axis 1. They may alias. In global memory, frequencies are
//   in natural order.
// Grid: min(item_count, resident blocks). A work item is the entire axis, for one plane, one index of the
//   other outer axis, and one chunk of tile.column_count columns.
__global__ void __launch_bounds__(384, 2) fft_pass_kernel(const __grid_constant__ PassParams params) {
  const Tile& tile = params.tile;
  const RowTables tables(tile);
  const int chunk_count = (params.column_count + tile.column_count - 1) / tile.column_count;
  fill_twiddles(tile.height_twiddles_offset, tile.row_count);
  // A pass needs no mirror rows, so that table caches each row's frequency.
  for (int row = threadIdx.x; row < tile.row_count; row += blockDim.x)
    tables.mirror_rows[row] = position_to_frequency(tile.height_axis, row);

  for (unsigned item = blockIdx.x; item < params.item_count; item += gridDim.x) {
    const unsigned plane = item / chunk_count / params.other_axis_length;
    const int first_column = item % chunk_count * tile.column_count;
    const uint16_t other_index = item / chunk_count % params.other_axis_length;
    for (int row = threadIdx.x; row < tile.row_count; row += blockDim.x) {
      const uint16_t i = row, k = tables.mirror_rows[row];
      tables.indices[row] = params.axis ? RowIndex{other_index, i} : RowIndex{i, other_index};
      tables.frequencies[row] = params.axis ? RowIndex{other_index, k} : RowIndex{k, other_index};
    }
    __syncthreads();
    Region region = {plane / params.channel_count, int(plane % params.channel_count), first_column,
                     min(tile.column_count, params.column_count - first_column),
                     params.is_inverse ? tables.frequencies : tables.indices};
    load_tile(tile, params.input, region);
    transform_tile(tile, params.is_inverse);
    region.row_indices = params.is_inverse ? tables.indices : tables.frequencies;
    store_tile(tile, params.output, region);
    __syncthreads();
  }
}

// Returns −k mod n.
__device__ inline int mirror_index(int k, int n) { return k ? n - k : 0; }

// Fills the row tables for one tile of a plane. A tile is a stack of slabs, each a slice or a single row. The
// slab at an even index is followed by the slab of the mirrored frequency, unless it is its own mirror.
__device__ inline void fill_row_tables(const FilterParams& params, int tile_index) {
  const Tile& tile = params.tile;
  const RowTables tables(tile);
  const int height = tile.height_axis.length, pair_count = (tile.row_count / height + 1) / 2;
#pragma unroll 1
  for (int row = threadIdx.x; row < tile.row_count; row += blockDim.x) {
    const int slab = row / height, position = row % height;
    // `primary` and `mirror` are the flat indices of the pair's two slabs over the outer axes.
    const int primary = tile_index * pair_count + slab / 2;
    int index0 = primary / params.outer_size[1], index1 = primary % params.outer_size[1];
    const int mirror = mirror_index(index0, params.outer_size[0]) * params.outer_size[1] +
                       mirror_index(index1, params.outer_size[1]);
    const bool is_used =
        index0 < params.outer_size[0] && (primary < mirror || (primary == mirror && slab % 2 == 0));
    if (slab % 2) index0 = mirror / params.outer_size[1], index1 = mirror % params.outer_size[1];
    const int k = position_to_frequency(tile.height_axis, position);
    tables.indices[row] =
        is_used ? RowIndex{uint16_t(index0), uint16_t(index1 + position)} : RowIndex{INVALID_INDEX, 0};
    tables.frequencies[row] = is_used ? RowIndex{uint16_t(index0), uint16_t(index1 + k)} : RowIndex{};
    tables.mirror_rows[row] = is_used ? (slab ^ (primary != mirror)) * height +
                                            frequency_to_position(tile.height_axis, mirror_index(k, height))
                                      : -1;
  }
}

// The real plane's spectrum at k, and at k + fft_size / 2 along the last axis.
struct alignas(16) BinPair {
  Complex low, high;
};

// Returns twice the real plane's bins, from the packed plane's spectrum at k (`value`) and at −k
// (`mirror_value`). twiddle is exp(−2πi · k / fft_size).
__device__ inline BinPair unpack_real_fft(Complex value, Complex mirror_value, Complex twiddle) {
  const Complex even = value + conj(mirror_value), odd = multiply_by_i(conj(mirror_value) - value) * twiddle;
  return {even + odd, even - odd};
}

// Multiplies the tile's spectrum by the filter, and swaps each frequency with its mirror for the inverse.
// If `saves_spectrum` is true, it only saves the unpacked spectrum; the same thread reads each value back in
// the next call. A thread stays in one row, and processes one pair of mirrored frequencies at a time.
template <class Filter, bool IS_BACKWARD>
__device__ __forceinline__ void filter_tile(const FilterParams& params, const WorkItem& item,
                                            bool saves_spectrum) {
  const Tile& tile = params.tile;
  const RowTables tables(tile);
  const int* positions = reinterpret_cast<int*>(shared_memory + tile.positions_offset);
  const int padded_row_count = tile.padded_row_count.value, column_count = tile.column_count;
  const int fft_size = params.fft_size[2];
  BinPair* saved_spectrum = params.saved_spectrum
                                ? static_cast<BinPair*>(params.saved_spectrum) +
                                      int64_t(blockIdx.x) * padded_row_count * (column_count / 2 + 1)
                                : reinterpret_cast<BinPair*>(shared_memory + tile.saved_spectrum_offset);
  const bool is_signal = params.rank == 1;
  const AxisFactors& height_axis = tile.height_axis;
  const int frequency_stride = is_signal ? params.outer_size[1] * height_axis.length : 1;
  // After the rows of the first butterfly, adjacent rows have adjacent mirrors, so the threads start there.
  const int first_row = height_axis.stage_count > 1 ? height_axis.radices[height_axis.stage_count - 1] : 0;
  Filter filter(params, item);

#pragma unroll 1
  for (int task = threadIdx.x; task < padded_row_count * params.threads_per_row; task += blockDim.x) {
    const auto [first_column, row_offset] = divmod(task, tile.padded_row_count);
    const int row = divmod(row_offset + first_row, tile.padded_row_count).remainder;
    const int mirror_row = row < tile.row_count ? tables.mirror_rows[row] : -1;
    if (mirror_row < 0) continue;
    const RowIndex k = tables.frequencies[row];
    // A signal's frequency is k.axis1 + frequency_stride · column, so negating it carries into the column.
    const int k1 = is_signal ? 0 : k.axis1, frequency_offset = k.axis1 - k1, carry = frequency_offset > 0;
    const auto filter_row = filter.make_row(k.axis0, k1);
    const auto mirror_filter_row =
        filter.make_row(mirror_index(k.axis0, params.fft_size[0]), mirror_index(k1, params.fft_size[1]));
    const Complex row_twiddle = is_signal ? compute_twiddle(frequency_offset, fft_size) : Complex{1, 0};
    Complex* row_ptr = shared_memory + row * tile.pitch;
    Complex* mirror_row_ptr = shared_memory + mirror_row * tile.pitch;
    const bool owns_dc_bin = first_column == 0 && k.axis0 == 0 && k.axis1 == 0;
    if (IS_BACKWARD && !saves_spectrum && owns_dc_bin && params.plane_sums)
      params.plane_sums[item.sample * params.channel_count + item.channel] = row_ptr->re + row_ptr->im;

#pragma unroll 1
    for (int column = first_column; 2 * column <= column_count; column += params.threads_per_row) {
      const int mirror_column = mirror_index(column + carry, column_count);
      if (mirror_column < column || (mirror_column == column && mirror_row < row)) continue;
      Complex &value = row_ptr[positions[column]], &mirror_value = mirror_row_ptr[positions[mirror_column]];
      const Complex twiddle = shared_memory[tile.width_twiddles_offset + column] * row_twiddle;
      const BinPair bins = unpack_real_fft(value, mirror_value, twiddle);
      BinPair saved_bins = {};
      if constexpr (IS_BACKWARD) {
        BinPair& entry = saved_spectrum[column * padded_row_count + row_offset];
        if (saves_spectrum) {
          entry = bins;
          continue;
        }
        saved_bins = entry;
      }
      // Taking the real part of the result makes the effective filter (T(k) + conj(T(−k))) / 2.
      const auto filter_bin = [&](Complex bin, Complex saved_bin, int k2, int mirror_k2) {
        bin = bin * params.scale;
        const Complex response =
            filter.evaluate(filter_row, k2) + conj(filter.evaluate(mirror_filter_row, mirror_k2));
        if constexpr (IS_BACKWARD) {
          const float weight = &value == &mirror_value ? 0.5f : 1;
          filter.accumulate_gradient(filter_row, k2, conj(bin) * saved_bin, weight);
          filter.accumulate_gradient(mirror_filter_row, mirror_k2, conj(conj(bin) * saved_bin), weight);
        }
        return bin * (IS_BACKWARD ? conj(response) : response);
      };
      const int low_k = to_signed_frequency(frequency_offset + frequency_stride * column, fft_size);
      const int high_k = low_k - fft_size / 2;
      const Complex low = filter_bin(bins.low, saved_bins.low, low_k, -low_k);
      const Complex high = params.is_packed
                               ? filter_bin(bins.high, saved_bins.high, high_k, low_k ? -high_k : high_k)
                               : Complex{};
      const Complex even = low + high, odd = (low - high) * conj(twiddle);
      mirror_value = even + multiply_by_i(odd);
      value = conj(even) + multiply_by_i(conj(odd));
    }
    if (!IS_BACKWARD && owns_dc_bin && params.bias)
      *row_ptr = *row_ptr + Complex{1, 1} * params.bias[item.channel];
  }
  if (IS_BACKWARD && !saves_spectrum) filter.store_gradient();
}

// Filters each plane, transforming the axes that no pass transforms:
//
//   forward:   output = real(ifftn(T · fftn(input))) + bias
//   backward:  output = real(ifftn(conj(T) · fftn(input))),  plane_sums = Σ input over each plane
//
// Backward also writes the partial sums of T's gradient, from the spectra of `input` and `saved_input`.
//
// Shapes: input, output and saved_input are (N, M, *size), except that forward's output and backward's input
//   hold every stride-th element; if there are passes, all three are their spectra in the workspace. bias is
//   (M), and plane_sums is (N, M). partials is (N · tiles_per_plane · warps per block, M, MOMENT_COUNT) for
//   ResolventFilter, and (N, *table shape) for TableFilter.
// Grid: min(item_count, resident blocks). A work item is one tile of one plane.
template <class Filter, bool IS_BACKWARD>
__global__ void __launch_bounds__(512, 1) filter_kernel(const __grid_constant__ FilterParams params) {
  const Tile& tile = params.tile;
  fill_twiddles(tile.height_twiddles_offset, tile.height_axis.length);
  fill_twiddles(tile.width_twiddles_offset, 2 * tile.column_count);
  for (int k = threadIdx.x; k < tile.column_count; k += blockDim.x)
    reinterpret_cast<int*>(shared_memory + tile.positions_offset)[k] =
        frequency_to_position(tile.width_axis, k);

  for (unsigned index = blockIdx.x; index < params.item_count; index += gridDim.x) {
    const unsigned plane = index / params.tiles_per_plane;
    const WorkItem item = {plane / params.channel_count, int(plane % params.channel_count),
                           int(index % params.tiles_per_plane)};
    const Region region = {item.sample, item.channel, 0, tile.column_count, RowTables(tile).indices};
    if (params.tiles_per_plane > 1 || index == blockIdx.x) fill_row_tables(params, item.tile_index);
    // This is a loop so that the three transforms share one copy of the butterflies in the instruction cache.
    enum { SAVED_INPUT, INPUT, OUTPUT };
#pragma unroll 1
    for (int phase = IS_BACKWARD ? SAVED_INPUT : INPUT; phase <= OUTPUT; ++phase) {
      if (phase != OUTPUT) {
        __syncthreads();
        load_tile(tile, phase == SAVED_INPUT ? params.saved_input : params.input, region);
      }
      transform_tile(tile, phase == OUTPUT);
      if (phase != OUTPUT) filter_tile<Filter, IS_BACKWARD>(params, item, phase == SAVED_INPUT);
    }
    store_tile(tile, params.output, region);
    if (params.tiles_per_plane > 1) __syncthreads();
  }
}

}  // namespace sinbasis
