// The number formats that products are computed in. A narrow one holds `kGroup` values in each
// 32-bit word, so weights and rows are laid out as if they were floats, with less depth. All that
// differs between processors is `add_products`: lane by lane, sum + the dot product of two words.
//
// Rounding errors grow with the gate sums, but the range in which a gate is sensitive does not. So
// a row with gains whose sums would have a root mean square above `kLargestSums` is not narrowed.
#pragma once

#include "cpu/precision.h"
#include "cpu/simd/bfloat16.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

namespace cwt::cpu::CWT_ISA {

using Floats = Vector<float>;

CWT_INLINE Floats as_floats(Floats sums) { return sums; }
CWT_INLINE Floats as_floats(Words sums) {
  return __builtin_convertvector(Vector<int32_t>(sums), Floats);
}

template <class T>
struct Exact {
  using Sum = Vector<T>;
  static constexpr const char* kName = sizeof(T) == 4 ? "float32" : "float64";
  static constexpr int kGroup = 1;
  static constexpr int64_t kBlock = kOneBlock;
  static constexpr bool kScaled = false;
  static constexpr int kSourceOffset = 0;

  static CWT_INLINE Sum add_products(Sum sum, Sum source, Sum weights) {
    return sum + source * weights;
  }
};

struct Bfloat16Pairs {
  using Sum = Floats;
  static constexpr const char* kName = "bfloat16";
  static constexpr int kGroup = 2;
  static constexpr int64_t kBlock = kOneBlock;
  static constexpr bool kScaled = false;
  static constexpr float kLargestSums = 5;
  static constexpr int kSourceOffset = 0;

  template <bool kIsSource>
  static CWT_INLINE Floats word(const Floats (&values)[kGroup]) {
    return Floats(bfloat16_pairs(values[0], values[1]));
  }

#if defined(__AVX512BF16__)
  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
    return _mm512_dpbf16_ps(sum, __m512bh(source), __m512bh(weights));
  }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(source), vreinterpretq_bf16_f32(weights));
  }
#endif
};

// Each row of a source and each column of the weights has a scale of its own. Sums wrap round, so
// only the total has to fit.
template <int kBits, int kOffset>
struct Integers {
  using Sum = Words;
  static constexpr const char* kName = kBits == 8 ? "int8" : "int16";
  static constexpr int kGroup = 32 / kBits;
  static constexpr int64_t kBlock = kOneBlock;
  static constexpr bool kScaled = true, kByNorm = kBits == 16;
  static constexpr float kLargest = (1 << (kBits - 1)) - 1;
  static constexpr float kLargestSums = kBits == 8 ? 5 : 20;
  static constexpr int kSourceOffset = kOffset;  // for instructions that want it unsigned

  // Adding this rounds to an integer, and leaves it in the low bits.
  static constexpr float kRounder = 3 << 22;

  template <bool kIsSource>
  static CWT_INLINE Floats word(const Floats (&values)[kGroup]) {
    Words word{};
    CWT_UNROLL for (int i = 0; i < kGroup; ++i) {
      const Words rounded = Words(values[i] + (kRounder + (kIsSource ? kOffset : 0)));
      word |= (rounded & ((1 << kBits) - 1)) << (i * kBits);
    }
    return Floats(word);
  }
};

#if defined(__x86_64__)
CWT_INLINE Words dot_pairs(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#endif
}

// Stands in for bfloat16, with twice float32's rate and more digits. Scaling by the Euclidean norms
// bounds every dot product.
struct Int16Pairs : Integers<16, 0> {
  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
#if defined(__AVX512VNNI__) && defined(__FMA__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(source), "v"(weights));  // see Int8Quads
    return sum;
#else
    return sum + dot_pairs(Words(source), Words(weights));
#endif
  }
};
#endif

#if defined(__AVX512VNNI__)
// Around the intrinsics for VNNI, GCC copies and spills a tile's sums. Tests emulate them.
struct Int8Quads : Integers<8, 128> {
  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
#ifdef __FMA__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(source), "v"(weights));
    return sum;
#else
    return Sum(_mm512_dpbusd_epi32(__m512i(sum), __m512i(source), __m512i(weights)));
#endif
  }
};
#elif defined(__AVX2__)
// The instruction gives each half of a word its own 16-bit sum, and widening those costs as much
// again. So they are widened once for a block of words, and the scales also keep in range each
// pair of weights, which the instruction would saturate, and the norms of each half of a block.
struct Int8Quads : Integers<8, 128> {
  using Sum = Vector<uint16_t>;
  static constexpr int64_t kBlock = 8;
  static constexpr float kLargestNorm = 179;  // with 2 for rounding, squared, is below 2^15

  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
#if defined(__AVX512F__)
    return sum + Sum(_mm512_maddubs_epi16(__m512i(source), __m512i(weights)));
#else
    return sum + Sum(_mm256_maddubs_epi16(__m256i(source), __m256i(weights)));
#endif
  }

  static CWT_INLINE Words widen(Sum sum) { return dot_pairs(Words(sum), Words{} + 0x10001); }
};
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
struct Int8Quads : Integers<8, 0> {
  static CWT_INLINE Sum add_products(Sum sum, Floats source, Floats weights) {
    return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(source), int8x16_t(weights)));
  }
};
#endif

// Winograd's inner product (1968) trades a multiplication for two additions, by crossing two words:
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
// where the last two terms are summed once for a row and once for a column. That pays where adders
// would otherwise idle: on Zen 5, and on Zen 2, which multiplies integers in one pipe only.
template <class F>
constexpr bool kCrossed = requires { &F::add_words; };

// In each whole vector of words, one in this many is crossed with the next. Two words in every
// three load Zen 5's adders and multipliers evenly.
constexpr int kCrossingPeriod = kVectorBytes == 64 ? 3 : 2;

// It gains nothing while a product waits for its weights, and Zen 5's soon do.
constexpr bool repays_crossing(int64_t rows, int64_t width) {
  return kVectorBytes == 64 ? rows >= 6 && width >= kLeastCrossedWidth : rows >= 3;
}

constexpr bool starts_crossing(int64_t lane) {
  return lane % kCrossingPeriod == 0 && lane + 1 < kLanes<float>;
}

// Rows and columns are scaled to the same norm, or the smaller would lose its digits in the sum.
struct CrossedFloats : Exact<float> {
  static constexpr bool kScaled = true, kByNorm = true;
  static constexpr float kLargest = 1, kLargestSums = 20;

  template <bool kIsSource>
  static CWT_INLINE Floats word(const Floats (&values)[kGroup]) {
    return values[0];
  }

  static CWT_INLINE Floats add_words(Floats a, Floats b) { return a + b; }
};

#if defined(__AVX2__)
// Exact, as each value leaves a bit to spare.
struct CrossedInt16Pairs : Int16Pairs {
  static constexpr float kLargest = (1 << 14) - 1;

  static CWT_INLINE Floats add_words(Floats a, Floats b) {
    return Floats(Vector<uint16_t>(a) + Vector<uint16_t>(b));
  }
};
#endif

template <class F>
constexpr bool kBlocked = F::kBlock != kOneBlock;

// What serves bfloat16 tensors, and frozen weights of 16 and of 8 bits.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
using ForBfloat16 = Bfloat16Pairs;
using ForFrozen16 = Bfloat16Pairs;
using ForFrozen8 = Int8Quads;
#elif defined(__AVX2__)
using ForBfloat16 = Exact<float>;
using ForFrozen16 = Int16Pairs;
using ForFrozen8 = Int8Quads;
#elif defined(__x86_64__)
using ForBfloat16 = Exact<float>;
using ForFrozen16 = Int16Pairs;
using ForFrozen8 = Int16Pairs;
#else
using ForBfloat16 = Exact<float>;
using ForFrozen16 = Exact<float>;
using ForFrozen8 = Exact<float>;
#endif

// And what takes the place of float32 and of 16 bits, where there are adders to spare.
#if defined(__AVX512VNNI__)
using Crossed32 = CrossedFloats;
using Crossed16 = CrossedInt16Pairs;
#elif defined(__AVX2__) && !defined(__AVX512F__)
using Crossed32 = Exact<float>;
using Crossed16 = CrossedInt16Pairs;
#else
using Crossed32 = Exact<float>;
using Crossed16 = ForFrozen16;
#endif

template <class T>
Packing frozen_packing(Precision precision, bool cross) {
  const auto of = []<class F>(F) {
    return Packing{kLanes<T>, F::kGroup, F::kBlock, true, kCrossed<F>, true};
  };
  if (precision == Precision::kInt8) return of(ForFrozen8{});
  if (precision == Precision::kBfloat16) return cross ? of(Crossed16{}) : of(ForFrozen16{});
  return cross ? of(Crossed32{}) : of(Exact<T>{});
}

// Calls use(format) with the narrow format of a Packing, where T has one.
template <class T, class Use>
CWT_INLINE void with_narrow_format(const Packing& packing, Use use) {
  const auto tried = [&]<class F>(F format) CWT_INLINE_LAMBDA {
    if constexpr (std::is_same_v<T, float> && !std::is_same_v<F, Exact<float>>) {
      if (packing.group == F::kGroup && packing.crossed == kCrossed<F>) return use(format), true;
    }
    return false;
  };
  tried(ForFrozen8{}) || tried(ForFrozen16{}) || tried(Crossed16{}) || tried(Crossed32{});
}

}  // namespace cwt::cpu::CWT_ISA
