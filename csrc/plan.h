// The spectral core for one plane size on one GPU: its tiles, launch configurations and workspace size.
#pragma once

#include <stdexcept>
#include <vector>

#include "params.h"

namespace sinbasis {

// The kernels do not support this size. Any other failure, such as a CUDA error, is a std::runtime_error.
struct UnsupportedSizeError : std::domain_error {
  using std::domain_error::domain_error;
};

// A tensor of shape (N, M, *size), with its strides in elements.
struct TensorView {
  void* data;
  std::vector<int64_t> strides;
};

// The arguments of Plan::run. Only backward has saved_input, partials and plane_sums; only forward has bias.
struct RunArgs {
  int64_t batch_size, channel_count;
  Dtype dtype;
  TensorView input, output, saved_input;
  Filters filters;
  const float* bias;
  float *partials, *plane_sums;
  char* workspace;
  void* stream;
};

class Plan {
 public:
  Plan(int device, const std::vector<int64_t>& size, const std::vector<int64_t>& stride, bool zero_padded,
       bool is_table, bool is_backward);

  // The number of outer axes that are transformed in separate launches.
  int get_pass_count() const { return int(passes_.size()); }
  // The number of chunks of partial moments for each sample.
  int get_chunk_count() const;
  // The workspace traffic for each plane: bytes read plus bytes written.
  int64_t get_temporary_bytes() const;
  int64_t get_workspace_bytes(int64_t plane_count) const;
  void run(const RunArgs& args) const;

 private:
  struct LaunchConfig {
    int thread_count, resident_block_count;
  };
  struct Pass {
    PassParams params;
    LaunchConfig config;
  };

  void reshape_signal();
  void add_pass(int axis);
  void plan_filter();
  bool fits_shared_memory(const Tile& tile) const;
  template <class Params, class CostFunction>
  LaunchConfig select_launch_config(void (*kernel)(Params), const Tile& tile,
                                    CostFunction estimate_cost) const;
  GlobalArray make_tensor_array(const TensorView& tensor, Dtype dtype, bool is_strided) const;
  GlobalArray make_spectrum_array(char* data, int channel_count, int completed_pass_count) const;
  int64_t get_spectrum_bytes(int completed_pass_count) const;
  int64_t get_saved_spectrum_bytes() const;

  int device_, max_shared_bytes_, sm_count_;
  bool is_backward_;
  int size_[3] = {1, 1, 1}, step_[3] = {1, 1, 1};
  int complex_size_[3];  // of the complex transform
  std::vector<Pass> passes_;
  FilterParams filter_params_ = {};
  void (*filter_kernel_)(FilterParams);
  LaunchConfig filter_config_;
};

}  // namespace sinbasis
