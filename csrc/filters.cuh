// The two kinds of filter T, a resolvent and a table, and the gradients of their parameters.
//
// sinbasis_kernels/sonic/kernels/filters.py gives the formulas and the order of the moments, and reduces the
// moments to the modes' gradient. Both classes have the same interface:
//
//   make_row             precomputes a `Row`: the terms of T that are constant along the last axis.
//   evaluate             returns T(k).
//   accumulate_gradient  adds the gradient of one term of Σ real(T(k) · cross_spectrum(k)). It is called for
//                        every k of the full spectrum; a k that is visited twice has the weight ½.
//   store_gradient       writes the accumulated sums to params.partials.
#pragma once

#include "butterflies.cuh"
#include "params.h"

namespace sinbasis {

// The plane that a block is filtering, and the index of the tile within that plane.
struct WorkItem {
  int64_t sample;
  int channel, tile_index;
};

// omega_parallel is ω · direction, and omega_perp_squared is |ω|² − omega_parallel².
class ResolventFilter {
 public:
  struct Row {
    float omega[2], omega_parallel, omega_perp_squared;
    float cross_term;  // the coefficient of the last axis's ω in omega_perp_squared
  };

  __device__ __forceinline__ ResolventFilter(const FilterParams& params, const WorkItem& item)
      : params(params), item(item) {
    const Filters& filters = params.filters;
    const float* mode = filters.values + int64_t(item.channel) * filters.field_count;
    // The phase is reduced modulo 2π in double precision. The range reduction of sincosf would use the stack.
    const double cycles = mode[1] * 0.15915494309189535;
    gain = exp_i_pi(2 * float(cycles - rint(cycles))) * mode[0];
    damping = decode_positive(mode[2]);
    frequency = mode[3];
    diffusion = filters.field_count > 4 + params.rank ? decode_positive(mode[4 + params.rank]) : 0;
    float squared_norm = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int axis = i + params.rank - 3;
      const bool has_spacing = axis >= 0 && filters.spacing;
      const float spacing =
          has_spacing ? filters.spacing[filters.has_spacing_per_sample * item.sample * params.rank + axis]
                      : 1;
      omega_step[i] = 6.2831853f / (params.fft_size[i] * spacing);
      direction[i] = axis >= 0 ? mode[4 + axis] : 0;
      squared_norm += direction[i] * direction[i];
    }
    const float norm = squared_norm > MIN_DIRECTION_NORM * MIN_DIRECTION_NORM ? sqrtf(squared_norm) : 1;
#pragma unroll
    for (float& component : direction) component /= norm;
  }

  // omega_perp_squared is expanded term by term, to avoid cancellation for an axis-aligned direction.
  __device__ __forceinline__ Row make_row(int k0, int k1) const {
    const float omega0 = to_signed_frequency(k0, params.fft_size[0]) * omega_step[0];
    const float omega1 = to_signed_frequency(k1, params.fft_size[1]) * omega_step[1];
    const float omega_parallel = omega0 * direction[0] + omega1 * direction[1];
    const float omega_perp_squared = omega0 * omega0 * get_perp_weight(0) +
                                     omega1 * omega1 * get_perp_weight(1) -
                                     2 * omega0 * direction[0] * omega1 * direction[1];
    return {{omega0, omega1}, omega_parallel, omega_perp_squared, -2 * omega_parallel * direction[2]};
  }

  __device__ __forceinline__ Complex evaluate(const Row& row, int k) const {
    return gain * compute_terms(row, k).resolvent;
  }

  __device__ __forceinline__ void accumulate_gradient(const Row& row, int k, Complex cross_spectrum,
                                                      float weight) {
    const BinTerms bin = compute_terms(row, k);
    // With T = gain / D, ratio = cross_spectrum / D, and derivative = −∂(T · cross_spectrum) / ∂D.
    const Complex ratio = bin.resolvent * (cross_spectrum * weight);
    const Complex derivative = gain * bin.resolvent * ratio;
    const float grad_parallel = 2 * diffusion * bin.omega_parallel * derivative.re + derivative.im;
    const float terms[MOMENT_COUNT] = {
        ratio.re, ratio.im, -derivative.re, -derivative.im, -derivative.re * bin.omega_perp_squared,
        grad_parallel * row.omega[0], grad_parallel * row.omega[1], grad_parallel * bin.omega};
#pragma unroll
    for (int i = 0; i < MOMENT_COUNT; ++i) moments[i] += terms[i];
  }

  // Each warp writes one chunk of the partials. Each of the first three shuffle rounds halves the number of
  // moments that a thread holds.
  __device__ __forceinline__ void store_gradient() {
    const int lane = threadIdx.x % WARP_SIZE, warp_count = blockDim.x / WARP_SIZE;
    static_for<3>([&](auto level) {
      constexpr int HALF = MOMENT_COUNT / 2 >> decltype(level)::value;
      const bool is_upper = lane & HALF;
#pragma unroll
      for (int i = 0; i < HALF; ++i) {
        const float kept = is_upper ? moments[HALF + i] : moments[i];
        const float sent = is_upper ? moments[i] : moments[HALF + i];
        moments[i] = kept + __shfl_xor_sync(~0u, sent, HALF);
      }
    });
    for (int lane_mask = MOMENT_COUNT; lane_mask < WARP_SIZE; lane_mask *= 2)
      moments[0] += __shfl_xor_sync(~0u, moments[0], lane_mask);
    const int64_t chunk =
        (item.sample * params.tiles_per_plane + item.tile_index) * warp_count + threadIdx.x / WARP_SIZE;
    // The direction's moments are rotated, so that those of the `rank` actual axes come first.
    const int moment_index = lane < 5 ? lane : 5 + (lane - 5 + params.rank) % 3;
    if (lane < MOMENT_COUNT)
      params.partials[(chunk * params.channel_count + item.channel) * MOMENT_COUNT + moment_index] =
          moments[0];
  }

 private:
  static constexpr float LOG_LIMIT = 10, MIN_DIRECTION_NORM = 1e-12f;  // as in sonic/modes.py

  struct BinTerms {
    Complex resolvent;
    float omega, omega_parallel, omega_perp_squared;
  };

  // Returns damping or diffusion from its stored value. The clamp must propagate NaN.
  __device__ float decode_positive(float stored) const {
    return params.filters.log_parameterized
               ? expf(fabsf(stored) > LOG_LIMIT ? copysignf(LOG_LIMIT, stored) : stored)
               : stored;
  }

  // Returns the coefficient of ω[axis]² in omega_perp_squared.
  __device__ __forceinline__ float get_perp_weight(int axis) const {
    return 1 - direction[axis] * direction[axis];
  }

  __device__ __forceinline__ BinTerms compute_terms(const Row& row, int k) const {
    const float omega = k * omega_step[2], omega_parallel = row.omega_parallel + omega * direction[2];
    const float omega_perp_squared =
        row.omega_perp_squared + omega * (row.cross_term + omega * get_perp_weight(2));
    // 1 / D = conj(D) / |D|²
    const Complex conjugate = {damping + diffusion * omega_perp_squared, frequency - omega_parallel};
    return {conjugate * __fdividef(1, conjugate.re * conjugate.re + conjugate.im * conjugate.im), omega,
            omega_parallel, omega_perp_squared};
  }

  const FilterParams& params;
  const WorkItem item;
  Complex gain;
  float damping, frequency, diffusion, direction[3], omega_step[3], moments[MOMENT_COUNT] = {};
};

class TableFilter {
 public:
  using Row = int;  // the row's offset in the table

  __device__ __forceinline__ TableFilter(const FilterParams& params, const WorkItem& item) : params(params) {
    const int64_t entry_count =
        int64_t(params.fft_size[0]) * params.fft_size[1] * (params.fft_size[2] / 2 + 1);
    values = reinterpret_cast<const Complex*>(params.filters.values) + item.channel * entry_count;
    grad_offset = 2 * (item.sample * params.channel_count + item.channel) * entry_count;
  }

  __device__ Row make_row(int k0, int k1) const {
    return (k0 * params.fft_size[1] + k1) * (params.fft_size[2] / 2 + 1);
  }

  __device__ Complex evaluate(Row row, int k) const {
    return is_stored(k) ? values[row + abs(k)] * get_multiplicity(k) : Complex{};
  }

  __device__ void accumulate_gradient(Row row, int k, Complex cross_spectrum, float) {
    if (is_stored(k))
      reinterpret_cast<Complex*>(params.partials + grad_offset)[row + abs(k)] =
          conj(cross_spectrum) * get_multiplicity(k);
  }

  __device__ void store_gradient() {}  // accumulate_gradient writes each entry directly.

 private:
  __device__ bool is_stored(int k) const { return k >= 0 || -2 * k == params.fft_size[2]; }
  __device__ static float get_multiplicity(int k) { return k > 0 ? 2 : 1; }

  const FilterParams& params;
  const Complex* values;
  int64_t grad_offset;
};

}  // namespace sinbasis
