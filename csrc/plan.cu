#include "plan.h"

#include <algorithm>
#include <climits>
#include <limits>
#include <string>

#include "kernels.cuh"

namespace sinbasis {
namespace {

// The complex numbers in a tile whose size the planner chooses: 32 KB, so that several blocks are resident.
constexpr int PREFERRED_TILE_SIZE = 4096;

// No longer axis fits in shared memory. An axis up to this length has at most 6 stages.
constexpr int MAX_AXIS_LENGTH = 1 << 15;

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or the next launch would report it again.
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

int ceil_div(int a, int b) { return (a + b - 1) / b; }
int pad_to_lanes(int n) { return ceil_div(n, LANE_COUNT) * LANE_COUNT; }

// Returns whether n has no prime factor above 7.
bool is_7_smooth(int64_t n) {
  for (int prime : {2, 3, 5, 7})
    while (n % prime == 0) n /= prime;
  return n == 1;
}

// Returns the factorization of n with the fewest stages and then the most balanced radices, largest first.
template <int... RADIX>
std::vector<int> factorize_length(int n, int max_radix, std::integer_sequence<int, RADIX...> radices) {
  std::vector<int> best;
  for (int radix : {RADIX...}) {
    if (radix > max_radix || n % radix) continue;
    std::vector<int> factors = factorize_length(n / radix, radix, radices);
    if (factors.empty() && radix < n) continue;
    factors.insert(factors.begin(), radix);
    if (best.empty() || factors.size() < best.size()) best = factors;
  }
  return best;
}

AxisFactors make_axis(int length) {
  AxisFactors axis = {length, 0, {}};
  if (length <= MAX_AXIS_LENGTH)
    for (int radix : factorize_length(length, length, Radices{})) axis.radices[axis.stage_count++] = radix;
  return axis;
}

// Returns a tile whose columns are stacks of transforms of length `height`. If `transforms_width` is true,
// its rows are transformed too. A nonzero `signal_length`, in complex numbers, adds the four-step twiddle
// stage between the two.
Tile make_tile(int row_count, int column_count, int height, bool transforms_width, int signal_length = 0) {
  Tile tile = {};
  tile.end_offset = INT_MAX;
  if (int64_t(row_count) * column_count > MAX_AXIS_LENGTH) return tile;
  tile.row_count = row_count, tile.column_count = column_count, tile.pitch = column_count | 1;
  tile.padded_row_count = pad_to_lanes(row_count);
  tile.column_group_count = ceil_div(column_count, LANE_COUNT);
  tile.height_axis = make_axis(height), tile.width_axis = make_axis(transforms_width ? column_count : 1);

  tile.height_twiddles_offset = row_count * tile.pitch;
  tile.width_twiddles_offset = tile.height_twiddles_offset + height;
  // The width has 2 · column_count twiddles, because unpack_real_fft also needs the odd ones.
  tile.positions_offset = tile.width_twiddles_offset + transforms_width * 2 * column_count;
  tile.row_tables_offset = tile.positions_offset + transforms_width * ceil_div(column_count, 2);
  tile.saved_spectrum_offset = 2 * ceil_div(tile.row_tables_offset + ceil_div(3 * row_count, 2), 2);
  tile.end_offset = tile.saved_spectrum_offset;

  const auto add_stages = [&](const AxisFactors& axis, int point_count, int line_count, int line_stride,
                              int point_stride, int twiddle_offset, int twiddle_count) {
    const int padded_line_count = pad_to_lanes(line_count), bytes = sizeof(Complex);
    for (int s = 0, group_size = axis.length; s < axis.stage_count; group_size /= axis.radices[s++]) {
      const int radix = axis.radices[s];
      tile.stages[tile.stage_count++] = {
          radix, point_count / radix * padded_line_count, line_count, padded_line_count, group_size / radix,
          bytes * line_stride, bytes * point_stride, bytes * twiddle_offset,
          bytes * (twiddle_count / group_size)};
    }
  };
  add_stages(tile.height_axis, row_count, column_count, 1, tile.pitch, tile.height_twiddles_offset, height);
  if (signal_length)
    tile.stages[tile.stage_count++] = {
        1, column_count * pad_to_lanes(row_count), row_count, pad_to_lanes(row_count), signal_length,
        0, 0, 0, 0};
  add_stages(tile.width_axis, column_count, row_count, tile.pitch, 1, tile.width_twiddles_offset,
             2 * column_count);
  return tile;
}

// Returns the number of points that one thread processes in a transform of the tile.
int estimate_transform_cost(const Tile& tile, int thread_count) {
  int cost = 0;
  for (int s = 0; s < tile.stage_count; ++s)
    cost += ceil_div(tile.stages[s].item_count, thread_count) * tile.stages[s].radix;
  return cost;
}

int get_threads_per_row(const Tile& tile, int thread_count) {
  return std::max(1, thread_count / tile.padded_row_count.value);
}

// A 16-byte vector must lie within one row of the array, and within one row of a tile of `column_count`.
bool can_vectorize(const GlobalArray& array, int column_count) {
  const int vector_width = array.dtype == Dtype::float32 ? 4 : 8;
  bool is_aligned =
      array.is_packed && array.stride[2] == 1 && reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
  for (int64_t n : {array.batch_stride, array.channel_stride, array.stride[0], array.stride[1],
                    int64_t(array.size[2]), int64_t(2 * column_count)})
    is_aligned &= n % vector_width == 0;
  for (const FastDivisor& step : array.step) is_aligned &= step.value == 1;
  return is_aligned &&
         array.size[0] * array.stride[0] + array.size[1] * array.stride[1] + array.size[2] <= INT_MAX;
}

template <class Params>
void launch_kernel(void (*kernel)(Params), Params params, int thread_count, int resident_block_count,
                   void* stream) {
  params.tile.band_count = std::max(1, thread_count / LANE_COUNT / params.tile.column_group_count.value);
  if (params.item_count > INT_MAX) throw UnsupportedSizeError("the batch has more than 2^31 tiles");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(std::min<int64_t>(resident_block_count, params.item_count)));
  config.blockDim = dim3(thread_count);
  config.dynamicSmemBytes = params.tile.end_offset * sizeof(Complex);
  config.stream = static_cast<cudaStream_t>(stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

}  // namespace

Plan::Plan(int device, const std::vector<int64_t>& size, const std::vector<int64_t>& stride, bool zero_padded,
           bool is_table, bool is_backward)
    : device_(device), is_backward_(is_backward) {
  const int rank = filter_params_.rank = int(size.size());
  std::fill_n(filter_params_.fft_size, 3, 1);
  int64_t element_count = 1;
  for (int i = 0; i < rank; ++i) {
    const int64_t fft_size = size[i] * (zero_padded ? 2 : 1);
    if (!is_7_smooth(fft_size)) throw UnsupportedSizeError("an axis's length has a prime factor above 7");
    if (fft_size > (INT_MAX / 2) / element_count)
      throw UnsupportedSizeError("a plane has more than 2^30 elements");
    element_count *= fft_size;
    size_[3 - rank + i] = int(size[i]);
    step_[3 - rank + i] = int(std::min(stride[i], fft_size));
    filter_params_.fft_size[3 - rank + i] = int(fft_size);
  }
  filter_params_.is_packed = filter_params_.fft_size[2] % 2 == 0;
  // unpack_real_fft and the sum T(k) + conj(T(−k)) each omit a factor of ½.
  filter_params_.scale = float(0.25 / element_count);
  std::copy_n(filter_params_.fft_size, 3, complex_size_);
  complex_size_[2] /= filter_params_.is_packed ? 2 : 1;

  check_cuda(cudaSetDevice(device), "select the GPU");
  check_cuda(cudaDeviceGetAttribute(&max_shared_bytes_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "query the GPU");
  check_cuda(cudaDeviceGetAttribute(&sm_count_, cudaDevAttrMultiProcessorCount, device), "query the GPU");
  filter_kernel_ =
      is_table ? (is_backward ? filter_kernel<TableFilter, true> : filter_kernel<TableFilter, false>)
               : (is_backward ? filter_kernel<ResolventFilter, true> : filter_kernel<ResolventFilter, false>);
  if (rank == 1) reshape_signal();
  plan_filter();
}

bool Plan::fits_shared_memory(const Tile& tile) const {
  return tile.end_offset <= max_shared_bytes_ / int(sizeof(Complex));
}

// Reshapes a signal into the matrix with the lowest cost, which counts idle threads and scalar accesses.
void Plan::reshape_signal() {
  const int length = complex_size_[2];
  double min_cost = std::numeric_limits<double>::infinity();
  for (int row_count = 1; row_count <= std::min(length, MAX_AXIS_LENGTH); ++row_count) {
    const int column_count = length / row_count;
    if (length % row_count || column_count > MAX_AXIS_LENGTH) continue;
    const int round_count = make_axis(row_count).stage_count + make_axis(column_count).stage_count + 4 +
                            2 * (column_count % 4 != 0);
    // Ties go to the most nearly square matrix: its tables are the smallest, and its passes fit the longest
    // signals.
    const double cost =
        double(round_count) * pad_to_lanes(row_count) * pad_to_lanes(column_count) + row_count + column_count;
    const bool is_feasible = fits_shared_memory(make_tile(row_count, LANE_COUNT, row_count, false)) &&
                             fits_shared_memory(make_tile(LANE_COUNT, column_count, 1, true));
    if (is_feasible && cost < min_cost)
      min_cost = cost, complex_size_[1] = row_count, complex_size_[2] = column_count;
  }
}

// Chooses the largest filter tile that fits: the plane, two slices, or a few rows. Passes transform the
// remaining axes.
void Plan::plan_filter() {
  const auto [depth, height, width] = complex_size_;
  const int signal_length = filter_params_.rank == 1 ? height * width : 0;
  int slab_count = depth > 1 ? 2 : 1;
  Tile tile = make_tile(slab_count * height, width, height, true, signal_length);
  filter_params_.outer_size[0] = depth, filter_params_.outer_size[1] = fits_shared_memory(tile) ? 1 : height;
  const auto [size0, size1] = filter_params_.outer_size;
  // The first primary_count slabs of a plane include one slab of each mirrored pair.
  const int primary_count = size0 / 2 * size1 + (size0 % 2 && size0 > 1 ? size1 : size1 / 2 + 1);
  if (!fits_shared_memory(tile)) {
    slab_count = std::clamp(PREFERRED_TILE_SIZE / width / LANE_COUNT * LANE_COUNT, LANE_COUNT,
                            pad_to_lanes(2 * primary_count));
    while (!fits_shared_memory(tile = make_tile(slab_count, width, 1, true, signal_length)) &&
           slab_count > LANE_COUNT)
      slab_count -= LANE_COUNT;
    if (!fits_shared_memory(tile))
      throw UnsupportedSizeError("the last axis is too long for this GPU's shared memory");
  }
  for (int axis : {0, 1})
    if (filter_params_.outer_size[axis] > 1) add_pass(axis);
  filter_params_.tiles_per_plane = ceil_div(primary_count, ceil_div(slab_count, 2));

  // The saved spectrum is in shared memory if three blocks still fit. A larger one is in the workspace, where
  // it relies on the L2 cache.
  const int pair_count = width / 2 + 1;
  const int extended_end_offset = tile.end_offset + 2 * tile.padded_row_count.value * pair_count;
  if (is_backward_ && 3 * extended_end_offset * int(sizeof(Complex)) <= max_shared_bytes_)
    tile.end_offset = extended_end_offset;
  filter_params_.tile = tile;
  filter_config_ = select_launch_config(filter_kernel_, tile, [&](int thread_count) {
    const int threads_per_row = get_threads_per_row(tile, thread_count);
    const int pairs_per_thread = ceil_div(tile.padded_row_count.value * threads_per_row, thread_count) *
                                 ceil_div(pair_count, threads_per_row);
    // Filtering one pair takes as many instructions as transforming 7 points.
    return 2 * estimate_transform_cost(tile, thread_count) + 7 * pairs_per_thread;
  });
  filter_params_.threads_per_row = get_threads_per_row(tile, filter_config_.thread_count);
}

void Plan::add_pass(int axis) {
  PassParams params = {};
  params.axis = axis;
  params.other_axis_length = axis ? complex_size_[0] : size_[1];
  params.column_count =
      filter_params_.rank == 1 ? complex_size_[2] : ceil_div(size_[2], filter_params_.is_packed ? 2 : 1);
  const int length = complex_size_[axis];
  const int max_tile_width = std::max(LANE_COUNT, PREFERRED_TILE_SIZE / length / LANE_COUNT * LANE_COUNT);
  int tile_width = pad_to_lanes(ceil_div(params.column_count, ceil_div(params.column_count, max_tile_width)));
  while (!fits_shared_memory(params.tile = make_tile(length, tile_width, length, false)) &&
         tile_width > LANE_COUNT)
    tile_width -= LANE_COUNT;
  if (!fits_shared_memory(params.tile))
    throw UnsupportedSizeError("an axis is too long for this GPU's shared memory");
  const auto estimate_cost = [&](int thread_count) {
    return estimate_transform_cost(params.tile, thread_count);
  };
  passes_.push_back({params, select_launch_config(fft_pass_kernel, params.tile, estimate_cost)});
}

// Returns the block size that minimizes estimate_cost(thread_count) / resident_block_count.
template <class Params, class CostFunction>
Plan::LaunchConfig Plan::select_launch_config(void (*kernel)(Params), const Tile& tile,
                                              CostFunction estimate_cost) const {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes_),
             "load a kernel");
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  LaunchConfig best = {};
  for (int thread_count = attributes.maxThreadsPerBlock; thread_count > 0; thread_count -= WARP_SIZE) {
    int block_count;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, kernel, thread_count,
                                                             tile.end_offset * sizeof(Complex)),
               "query a kernel's occupancy");
    block_count *= sm_count_;
    if (!best.resident_block_count || int64_t(estimate_cost(thread_count)) * best.resident_block_count <
                                          int64_t(estimate_cost(best.thread_count)) * block_count)
      best = {thread_count, block_count};
  }
  return best;
}

int Plan::get_chunk_count() const {
  return filter_params_.tiles_per_plane * filter_config_.thread_count / WARP_SIZE;
}

// Describes a caller's tensor. If `is_strided` is true, the tensor holds only every stride-th element.
GlobalArray Plan::make_tensor_array(const TensorView& tensor, Dtype dtype, bool is_strided) const {
  const int rank = filter_params_.rank;
  const int signal_row_length = rank == 1 ? complex_size_[2] * (filter_params_.is_packed ? 2 : 1) : 0;
  GlobalArray array = {tensor.data, dtype, filter_params_.is_packed, false, signal_row_length, {}, {},
                       tensor.strides[0], tensor.strides[1], {}};
  for (int axis = 0; axis < 3; ++axis) {
    array.size[axis] = size_[axis];
    array.step[axis] = is_strided ? step_[axis] : 1;
    array.stride[axis] = size_[axis] > 1 ? tensor.strides[axis + rank - 1] : 0;
  }
  array.is_vectorized = can_vectorize(array, complex_size_[2]);
  return array;
}

// Describes the planes in the workspace after `completed_pass_count` passes, which all work in place. An axis
// that is not yet transformed is stored without its zero padding.
GlobalArray Plan::make_spectrum_array(char* data, int channel_count, int completed_pass_count) const {
  const int width = 2 * passes_[0].params.column_count;
  const int64_t slice_stride = int64_t(passes_.back().params.axis ? complex_size_[1] : size_[1]) * width;
  const int64_t plane_stride = complex_size_[0] * slice_stride;
  const int height = passes_[completed_pass_count - 1].params.axis ? complex_size_[1] : size_[1];
  GlobalArray array = {data, Dtype::float32, true, false, 0, {complex_size_[0], height, width}, {},
                       channel_count * plane_stride, plane_stride, {slice_stride, width, 1}};
  array.is_vectorized = can_vectorize(array, complex_size_[2]);
  return array;
}

// Returns the size of one plane's spectrum after `completed_pass_count` passes.
int64_t Plan::get_spectrum_bytes(int completed_pass_count) const {
  if (completed_pass_count == 0) return 0;
  const GlobalArray array = make_spectrum_array(nullptr, 1, completed_pass_count);
  return int64_t(sizeof(float)) * array.size[0] * array.size[1] * array.size[2];
}

// Returns the workspace that one block needs for its saved spectrum, or 0 if it needs none.
int64_t Plan::get_saved_spectrum_bytes() const {
  const Tile& tile = filter_params_.tile;
  const bool is_in_workspace = is_backward_ && tile.end_offset == tile.saved_spectrum_offset;
  return is_in_workspace ? sizeof(BinPair) * tile.padded_row_count.value * (tile.column_count / 2 + 1) : 0;
}

int64_t Plan::get_temporary_bytes() const {
  int64_t bytes = 2 * get_saved_spectrum_bytes() * filter_params_.tiles_per_plane;
  for (int i = 1; i <= get_pass_count(); ++i) bytes += (is_backward_ ? 6 : 4) * get_spectrum_bytes(i);
  return bytes;
}

int64_t Plan::get_workspace_bytes(int64_t plane_count) const {
  const int64_t block_count =
      std::min<int64_t>(filter_config_.resident_block_count, plane_count * filter_params_.tiles_per_plane);
  return block_count * get_saved_spectrum_bytes() +
         (is_backward_ ? 2 : 1) * plane_count * get_spectrum_bytes(get_pass_count());
}

// The workspace holds, in order, each block's saved spectrum, the passes' spectra of saved_input, and the
// passes' spectra of input.
void Plan::run(const RunArgs& args) const {
  check_cuda(cudaSetDevice(device_), "select the GPU");
  const int channel_count = int(args.channel_count), pass_count = get_pass_count();
  const int64_t plane_count = args.batch_size * args.channel_count;
  const int64_t spectra_bytes = plane_count * get_spectrum_bytes(pass_count);
  char* const input_spectra = args.workspace + get_workspace_bytes(plane_count) - spectra_bytes;

  const auto launch_pass = [&](int index, const GlobalArray& input, const GlobalArray& output,
                               bool is_inverse) {
    auto [params, config] = passes_[index];
    params.input = input, params.output = output;
    params.is_inverse = is_inverse, params.channel_count = channel_count;
    params.item_count =
        plane_count * params.other_axis_length * ceil_div(params.column_count, params.tile.column_count);
    launch_kernel(fft_pass_kernel, params, config.thread_count, config.resident_block_count, args.stream);
    return output;
  };
  const auto launch_forward_passes = [&](GlobalArray array, char* spectra) {
    for (int i = 0; i < pass_count; ++i)
      array = launch_pass(i, array, make_spectrum_array(spectra, channel_count, i + 1), false);
    return array;
  };

  FilterParams params = filter_params_;
  const GlobalArray output = make_tensor_array(args.output, args.dtype, !is_backward_);
  if (is_backward_)
    params.saved_input = launch_forward_passes(make_tensor_array(args.saved_input, args.dtype, false),
                                               input_spectra - spectra_bytes);
  params.input =
      launch_forward_passes(make_tensor_array(args.input, args.dtype, is_backward_), input_spectra);
  params.output = pass_count ? params.input : output;
  params.filters = args.filters, params.bias = args.bias;
  params.partials = args.partials, params.plane_sums = args.plane_sums;
  params.saved_spectrum = get_saved_spectrum_bytes() ? args.workspace : nullptr;
  params.channel_count = channel_count, params.item_count = plane_count * params.tiles_per_plane;
  launch_kernel(filter_kernel_, params, filter_config_.thread_count, filter_config_.resident_block_count,
                args.stream);
  for (int i = pass_count - 1; i >= 0; --i)
    launch_pass(i, make_spectrum_array(input_spectra, channel_count, i + 1),
                i ? make_spectrum_array(input_spectra, channel_count, i) : output, true);
}

}  // namespace sinbasis
