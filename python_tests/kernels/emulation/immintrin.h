// Stands in for the AVX-512 intrinsics that the kernels use, in plain C++, after Intel's
// pseudocode. With it the widest build's vectors and layouts run on any x86-64.
#pragma once

#include <emmintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

template <class T, int kBytes = 64>
struct Register {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = 64>
using Lanes = typename Register<T, kBytes>::Type;

using __m512 = Lanes<float>;
using __m512i = Lanes<long long>;
using __m512bh = Lanes<uint16_t>;
using __m256i = Lanes<long long, 32>;

#define EMULATED inline __attribute__((noinline))

template <class T, int kBytes = 64, class Value>
Lanes<T, kBytes> each_lane(unsigned mask, Value value) {
  Lanes<T, kBytes> result{};
  for (unsigned lane = 0; lane < kBytes / sizeof(T); ++lane) {
    if (mask >> lane & 1) result[lane] = value(lane);
  }
  return result;
}

template <class T>
EMULATED Lanes<T> load_masked(unsigned mask, const T* from) {
  return each_lane<T>(mask, [&](int i) { return from[i]; });
}

template <class T>
EMULATED void store_masked(T* to, unsigned mask, Lanes<T> value) {
  for (unsigned lane = 0; lane < 64 / sizeof(T); ++lane) {
    if (mask >> lane & 1) to[lane] = value[lane];
  }
}

#define _mm512_maskz_loadu_ps load_masked<float>
#define _mm512_maskz_loadu_pd load_masked<double>
#define _mm512_mask_storeu_ps store_masked<float>
#define _mm512_mask_storeu_pd store_masked<double>

EMULATED __m256i _mm256_maskz_loadu_epi16(unsigned mask, const void* from) {
  return __m256i(each_lane<uint16_t, 32>(mask, [&](int i) { return ((const uint16_t*)from)[i]; }));
}

EMULATED void _mm256_mask_storeu_epi16(void* to, unsigned mask, __m256i a) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) ((uint16_t*)to)[i] = Lanes<uint16_t, 32>(a)[i];
  }
}

enum { _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

// Only with those two flags.
EMULATED __m512 _mm512_maskz_reduce_ps(unsigned mask, __m512 a, int) {
  return each_lane<float>(mask, [&](int i) { return std::isinf(a[i]) ? 0 : a[i] - floorf(a[i]); });
}

EMULATED __m512 _mm512_maskz_scalef_ps(unsigned mask, __m512 a, __m512 b) {
  return each_lane<float>(mask, [&](int i) { return a[i] * exp2(floor(b[i])); });
}

inline uint16_t nearest_bfloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return bits >> 16 | 0x40;
  return (std::isnormal(value) || std::isinf(value) ? bits + 0x7fff + (bits >> 16 & 1)
                                                    : bits & 0x80000000) >>
         16;
}

EMULATED Lanes<uint16_t, 32> _mm512_cvtneps_pbh(__m512 a) {
  return each_lane<uint16_t, 32>(-1, [&](int i) { return nearest_bfloat16(a[i]); });
}

EMULATED __m512bh _mm512_cvtne2ps_pbh(__m512 a, __m512 b) {
  return each_lane<uint16_t>(-1,
                             [&](int i) { return nearest_bfloat16(i < 16 ? b[i] : a[i - 16]); });
}

EMULATED __m512 _mm512_maskz_broadcast_f32x4(unsigned mask, __m128 a) {
  return each_lane<float>(mask, [&](int i) { return a[i % 4]; });
}

EMULATED __m512 _mm512_maskz_min_ps(unsigned mask, __m512 a, __m512 b) {
  return each_lane<float>(mask, [&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}

EMULATED __m512 _mm512_maskz_max_ps(unsigned mask, __m512 a, __m512 b) {
  return each_lane<float>(mask, [&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

EMULATED __m512i _mm512_maskz_cvtepu16_epi32(unsigned mask, __m256i a) {
  return __m512i(each_lane<uint32_t>(mask, [&](int i) { return Lanes<uint16_t, 32>(a)[i]; }));
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return int64_t{Lanes<int16_t>(a)[i]} * Lanes<int16_t>(b)[i]; };
  return __m512i(
      each_lane<int32_t>(-1, [&](int i) { return product(2 * i) + product(2 * i + 1); }));
}

inline int byte_pair(__m512i a, __m512i b, int pair) {
  const auto product = [&](int i) { return Lanes<uint8_t>(a)[i] * Lanes<int8_t>(b)[i]; };
  return product(2 * pair) + product(2 * pair + 1);
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return __m512i(
      each_lane<int16_t>(-1, [&](int i) { return std::clamp(byte_pair(a, b, i), -32768, 32767); }));
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return __m512i(each_lane<uint32_t>(-1, [&](int i) {
    return Lanes<uint32_t>(sum)[i] + byte_pair(a, b, 2 * i) + byte_pair(a, b, 2 * i + 1);
  }));
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  const auto widen = [](uint32_t half) { return std::bit_cast<float>(half << 16); };
  const auto product = [&](int i) { return widen(a[i]) * widen(b[i]); };
  return each_lane<float>(-1, [&](int i) { return sum[i] + product(2 * i + 1) + product(2 * i); });
}
