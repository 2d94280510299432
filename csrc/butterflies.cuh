// Complex arithmetic, and DFTs of up to 16 points in registers.
#pragma once

#include <cuda_runtime.h>

#include <numeric>
#include <utility>

namespace sinbasis {

struct alignas(8) Complex {
  float re, im;
};

__device__ inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
__device__ inline Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
__device__ inline Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
__device__ inline Complex conj(Complex a) { return {a.re, -a.im}; }
__device__ inline Complex multiply_by_i(Complex a) { return {-a.im, a.re}; }

// Returns exp(iπx).
__device__ inline Complex exp_i_pi(float x) {
  Complex z;
  sincospif(x, &z.im, &z.re);
  return z;
}

// Maps an index k in [0, n) to its signed frequency as fftfreq does, with the Nyquist frequency negative.
__device__ inline int to_signed_frequency(int k, int n) { return 2 * k < n ? k : k - n; }

// Returns exp(−2πi · k / n) for k < n. The signed frequency halves the angle, and so its rounding error.
__device__ inline Complex compute_twiddle(int k, int n) {
  return exp_i_pi(-2.0f * to_signed_frequency(k, n) / n);
}

// Calls body(i) for each i < N, where i is a constant expression.
template <class Body, int... I>
__device__ __forceinline__ void static_for(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int N, class Body>
__device__ __forceinline__ void static_for(Body body) {
  static_for(body, std::make_integer_sequence<int, N>{});
}

// Returns cos(2π · k / n) from its Taylor series, because std::cos is not constexpr.
__host__ __device__ constexpr float compute_cosine(int k, int n) {
  const double angle = 6.283185307179586 * (k % n) / n;
  double sum = 1, term = 1;
  for (int i = 2; i < 50; i += 2) sum += term *= -angle * angle / (i * (i - 1));
  return float(sum);
}
template <int K, int N> constexpr float COS = compute_cosine(K, N);
template <int K, int N> constexpr float SIN = compute_cosine(4 * K + 3 * N, 4 * N);

// Returns z · exp(−2πi · K / N).
template <int K, int N>
__device__ __forceinline__ Complex apply_twiddle(Complex z) {
  if constexpr (K == 0) return z;
  else if constexpr (4 * K == N) return {z.im, -z.re};
  else return z * Complex{COS<K, N>, -SIN<K, N>};
}

template <int N> constexpr int FIRST_FACTOR = N % 4 == 0 && N > 4 ? 4 : N % 2 == 0 ? 2 : N % 3 == 0 ? 3 : N;
template <int P, int Q> constexpr bool ARE_COPRIME = std::gcd(P, Q) == 1;

// Computes v[k] ← Σ v[j] · exp(−2πi · jk / N) in place.
template <int N>
__device__ __forceinline__ void compute_dft(Complex (&v)[N]) {
  constexpr int P = FIRST_FACTOR<N>, Q = N / P;
  if constexpr (N == 2) {
    const Complex sum = v[0] + v[1];
    v[1] = v[0] - v[1];
    v[0] = sum;
  } else if constexpr (Q == 1) {  // N is an odd prime: v[j] and v[N − j] share a cosine and a sine.
    const Complex first = v[0];
    Complex even[N / 2], odd[N / 2];
    static_for<N / 2>([&](auto j) {
      even[j.value] = v[j.value + 1] + v[N - 1 - j.value];
      odd[j.value] = v[j.value + 1] - v[N - 1 - j.value];
      v[0] = v[0] + even[j.value];
    });
    static_for<N / 2>([&](auto k) {
      constexpr int K = decltype(k)::value + 1;
      Complex cosine_sum = first + even[0] * COS<K, N>, sine_sum = odd[0] * SIN<K, N>;
      static_for<N / 2 - 1>([&](auto j) {
        constexpr int J = decltype(j)::value + 2;
        cosine_sum = cosine_sum + even[J - 1] * COS<J * K, N>;
        sine_sum = sine_sum + odd[J - 1] * SIN<J * K, N>;
      });
      v[K] = cosine_sum - multiply_by_i(sine_sum);
      v[N - K] = cosine_sum + multiply_by_i(sine_sum);
    });
  } else {  // Cooley–Tukey, or for coprime factors Good–Thomas, whose index mapping needs no twiddles.
    Complex rows[P][Q];
    static_for<Q>([&](auto q) {
      constexpr int J = decltype(q)::value;
      Complex column[P];
      static_for<P>([&](auto p) {
        column[p.value] = v[(Q * p.value + (ARE_COPRIME<P, Q> ? P : 1) * J) % N];
      });
      compute_dft(column);
      static_for<P>([&](auto p) {
        rows[p.value][J] = apply_twiddle<ARE_COPRIME<P, Q> ? 0 : decltype(p)::value * J, N>(column[p.value]);
      });
    });
    static_for<P>([&](auto p) { compute_dft(rows[p.value]); });
    static_for<N>([&](auto k) {
      v[k.value] = rows[k.value % P][ARE_COPRIME<P, Q> ? k.value % Q : k.value / P];
    });
  }
}

}  // namespace sinbasis
