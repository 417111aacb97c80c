// Tensors of bfloat16, read and written as vectors of float.
#pragma once

#include <bit>
#include <concepts>

#include "cpu/simd/vector.h"

namespace cwt::cpu::CWT_ISA {

enum class Bfloat16 : uint16_t {};

using Words = Vector<uint32_t>;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2), aligned(2), may_alias));

// Both of these round to the nearest, with ties to even. The second puts a value of each in a word.
#if defined(__AVX512BF16__)
CWT_INLINE Halves to_bfloat16(Vector<float> value) { return Halves(_mm512_cvtneps_pbh(value)); }

CWT_INLINE Words bfloat16_pairs(Vector<float> low, Vector<float> high) {
  const auto halves = Vector<uint16_t>(_mm512_cvtne2ps_pbh(high, low));
  return Words(shuffle(halves, halves, [](size_t lane) { return lane / 2 + lane % 2 * 16; }));
}
#else
CWT_INLINE Words round_upper_half(Vector<float> value) {
  const Words bits = Words(value);
  return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

CWT_INLINE Halves to_bfloat16(Vector<float> value) {
  return __builtin_convertvector(round_upper_half(value) >> 16, Halves);
}

CWT_INLINE Words bfloat16_pairs(Vector<float> low, Vector<float> high) {
  return round_upper_half(low) >> 16 | (round_upper_half(high) & 0xffff0000);
}
#endif

CWT_INLINE Vector<float> widen(Halves halves) {
  // GCC would convert each half of the vector apart.
#if defined(__AVX512F__)
  return Vector<float>(Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(halves))) << 16);
#elif defined(__AVX2__)
  return Vector<float>(Words(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vector<float>(__builtin_convertvector(halves, Words) << 16);
#endif
}

CWT_INLINE Vector<float> load(const Bfloat16* from, int64_t count = kLanes<float>) {
  if (count == kLanes<float>) return widen(*reinterpret_cast<const Halves*>(from));
#if defined(__AVX512F__)
  return widen(Halves(_mm256_maskz_loadu_epi16(first_lanes(count), from)));
#elif defined(__AVX2__)
  const __m128i pairs = _mm256_castsi256_si128(first_words(count / 2));
  const Words whole = Words(widen(Halves(_mm_maskload_epi32((const int*)from, pairs))));
  const uint32_t odd = count % 2 ? uint32_t(from[count - 1]) << 16 : 0;
  return Vector<float>(whole | (Words(first_words(count) ^ first_words(count - 1)) & odd));
#else
  Halves halves{};
  for (int64_t lane = 0; lane < count; ++lane) halves[lane] = uint16_t(from[lane]);
  return widen(halves);
#endif
}

CWT_INLINE void store(Bfloat16* to, Vector<float> value, int64_t count = kLanes<float>) {
  const Halves halves = to_bfloat16(value);
  if (count == kLanes<float>) {
    *reinterpret_cast<Halves*>(to) = halves;
  } else {
#if defined(__AVX512F__)
    _mm256_mask_storeu_epi16(to, first_lanes(count), __m256i(halves));
#else
    std::memcpy(to, &halves, count * sizeof(Bfloat16));
#endif
  }
}

template <std::floating_point T>
CWT_INLINE T read(const T* from) {
  return *from;
}

CWT_INLINE float read(const Bfloat16* from) { return std::bit_cast<float>(uint32_t(*from) << 16); }

// Calls use(S{}) with the type of a tensor's elements, which a pass in T can read.
template <class T, class Use>
CWT_INLINE void with_element(bool bfloat16, Use use) {
  if constexpr (std::is_same_v<T, float>) {
    if (bfloat16) return use(Bfloat16{});
  }
  use(T{});
}

}  // namespace cwt::cpu::CWT_ISA
