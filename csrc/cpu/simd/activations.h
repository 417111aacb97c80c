// Sigmoid and tanh on vectors, to a few units in the last place. Both saturate exactly, so a huge
// input has a zero gradient, and both pass a NaN on.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/simd/vector.h"

namespace cwt::cpu::CWT_ISA {

// Chebyshev fits of (2^r - 1) / r on [-1/2, 1/2], highest power first. Errors: 3e-7 and 9e-16.
constexpr float kFloatSeries[] = {0.00133813025f, 0.00966636852f, 0.0555038101f, 0.24022349f,
                                  0.693147181f};
constexpr double kDoubleSeries[] = {
    7.070977866508138e-09,  1.0205905413765595e-07, 1.3215451633221434e-06, 1.5252672924850737e-05,
    0.00015403530424776529, 0.0013333558200794592,  0.009618129107618665,   0.05550410866465167,
    0.24022650695910075,    0.6931471805599462};
// And of 2^r on [0, 1], to 8e-8.
constexpr float kFractionSeries[] = {0.00186713009f, 0.00901703028f, 0.0557999132f,
                                     0.24016445f,    0.693151312f,   1};

template <class V, class T, int kTerms>
CWT_INLINE V polynomial(V x, const T (&series)[kTerms]) {
  V sum = splat(series[0]);
  CWT_UNROLL for (int term = 1; term < kTerms; ++term) sum = sum * x + series[term];
  return sum;
}

// exp(kRate x) = power × 2^rest, with a whole power of two and a rest in [-1/2, 1/2].
template <class V>
struct Exponential {
  V power, rest;
};

template <int kRate, class V>
CWT_INLINE Exponential<V> split_exp(V x) {
  using T = Element<V>;
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr T kScale = kRate * std::numbers::log2e_v<T>;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr T kRounder = T(uint64_t{3} << (kFractionBits - 1)) + kBias;

  x = clamp_magnitude(x, (kBias - T(0.1)) / (kRate < 0 ? -kScale : kScale));
  const V rounded = x * kScale + kRounder;
  return {V(Bits<T>(rounded) << kFractionBits), x * kScale - (rounded - kRounder)};
}

// exp(kRate x) + kOffset, without cancellation when the offset is -1.
template <int kRate, int kOffset, class V>
CWT_INLINE V exp_plus(V x) {
  const auto [power, rest] = split_exp<kRate>(x);
  V series;
  if constexpr (sizeof(Element<V>) == 4) {
    series = polynomial(rest, kFloatSeries);
  } else {
    series = polynomial(rest, kDoubleSeries);
  }
  return (power * rest) * series + (power + Element<V>(kOffset));
}

struct Math {
  static CWT_INLINE Vector<double> sigmoid(Vector<double> x) { return 1 / exp_plus<-1, 1>(x); }

  static CWT_INLINE Vector<float> sigmoid(Vector<float> x) {
    using V = Vector<float>;
#if defined(__AVX512F__)
    // 2^t = 2^floor(t) × 2^fraction, in instructions that need no clamping.
    const V t = x * -std::numbers::log2e_v<float>;
    const V fraction = _mm512_maskz_reduce_ps(-1, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return 1 / (1 + V(_mm512_maskz_scalef_ps(-1, polynomial(fraction, kFractionSeries), t)));
#else
    // 2^rest = above / below to 4e-7, and that division comes free with the sigmoid's own.
    const auto [power, rest] = split_exp<-1>(x);
    const V even = rest * rest + 25.0391189f;
    const V above = even + rest * 8.67784304f, below = even - rest * 8.67784304f;
    return below / (below + power * above);
#endif
  }

  template <class V>
  static CWT_INLINE V tanh(V x) {
    const V grown = exp_plus<2, -1>(x);
    return grown / (grown + 2);
  }

  template <class V>
  static CWT_INLINE V gate(V value, V sign) {
    return sign <= 0 ? V{} : value;
  }
};

// For results of 16 bits or fewer. The sigmoid stays, as a long memory depends on its tails.
struct CoarseMath : Math {
  // A minimax fit, to 1e-4. Its coefficients are short enough to make it exactly 1 at the limit.
  static CWT_INLINE Vector<float> tanh(Vector<float> x) {
    x = clamp_magnitude(x, 5);
    const Vector<float> square = x * x;
    return x * ((square + 145.875f) * square + 1401.171875f) /
           ((square * 18.625f + 612.9375f) * square + 1401.171875f);
  }
};

}  // namespace cwt::cpu::CWT_ISA
