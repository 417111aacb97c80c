// The vector type, and the few operations that the compiler's extensions do not give.
// Everything under simd/ is compiled once for each instruction set, in the namespace CWT_ISA.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/portable.h"
#include "cpu/share.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define CWT_UNROLL _Pragma("GCC unroll 32")
#define CWT_INLINE_LAMBDA __attribute__((always_inline))

namespace cwt::cpu::CWT_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {};

template <class T>
  requires std::is_arithmetic_v<T>
struct VectorOf<T> {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};

template <class T>
using Vector = typename VectorOf<T>::Type;
template <class V>
using Element = std::remove_cvref_t<decltype(V{}[0])>;
template <class T>
using Bits = Vector<std::conditional_t<sizeof(T) == 2, uint16_t,
                                       std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;
template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

// With no arithmetic, since the bits may be a narrow format's.
template <class T>
CWT_INLINE Vector<T> splat(T value) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) CWT_INLINE_LAMBDA {
    return Vector<T>{(void(kLane), value)...};
  }(std::make_index_sequence<kLanes<T>>());
}

template <class T>
CWT_INLINE Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <class T>
CWT_INLINE void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = value;
}

// Hides a value from the optimiser. Tests emulate vectors wider than their processor's registers.
template <class V>
CWT_INLINE void keep_in_register([[maybe_unused]] V& value) {
#ifdef __FMA__
  asm("" : "+v"(value));
#endif
}

// kCount elements, over and over. It is 1, or else a quarter of a vector.
template <int kCount, class T>
CWT_INLINE Vector<T> load_repeated(const T* from) {
  static_assert(kCount == 1 || kCount * 4 == kLanes<T>);
  if constexpr (kCount > 1) {
#if defined(__AVX512F__)
    return Vector<T>(_mm512_maskz_broadcast_f32x4(-1, _mm_loadu_ps((const float*)from)));
#elif defined(__AVX2__)
    return Vector<T>(_mm256_broadcast_sd((const double*)from));
#endif
  }
  return splat(*from);
}

// These touch only the first `count` lanes' memory. The other lanes load as zero.
// clang-format off
#if defined(__AVX512F__)
CWT_INLINE unsigned first_lanes(int64_t count) { return (1u << count) - 1; }
CWT_INLINE Vector<float> load_first(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
CWT_INLINE Vector<double> load_first(const double* from, int64_t count) { return _mm512_maskz_loadu_pd(first_lanes(count), from); }
CWT_INLINE void store_first(float* to, Vector<float> value, int64_t count) { _mm512_mask_storeu_ps(to, first_lanes(count), value); }
CWT_INLINE void store_first(double* to, Vector<double> value, int64_t count) { _mm512_mask_storeu_pd(to, first_lanes(count), value); }
#elif defined(__AVX2__)
CWT_INLINE __m256i first_words(int64_t count) { return __m256i(Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)); }
CWT_INLINE Vector<float> load_first(const float* from, int64_t count) { return _mm256_maskload_ps(from, first_words(count)); }
CWT_INLINE Vector<double> load_first(const double* from, int64_t count) { return _mm256_maskload_pd(from, first_words(2 * count)); }
// clang-format on

// In pieces of 16, 8 and 4 bytes: a masked store is dozens of operations on AMD's AVX2 processors.
template <class T>
CWT_INLINE void store_first(T* to, Vector<T> value, int64_t count) {
  const int64_t words = count * (sizeof(T) / 4);
  float* at = reinterpret_cast<float*>(to);
  __m128 rest = _mm256_castps256_ps128(__m256(value));
  if (words & 4) {
    _mm_storeu_ps(at, rest);
    rest = _mm256_extractf128_ps(__m256(value), 1);
  }
  if (words & 2) {
    _mm_storeu_si64(at + (words & 4), __m128i(rest));
    rest = _mm_movehl_ps(rest, rest);
  }
  if (words & 1) _mm_store_ss(at + (words & 6), rest);
}
#else
template <class T>
CWT_INLINE Vector<T> load_first(const T* from, int64_t count) {
  Vector<T> value{};
  for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}
template <class T>
CWT_INLINE void store_first(T* to, Vector<T> value, int64_t count) {
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
}
#endif

template <class T>
CWT_INLINE Vector<T> load(const T* from, int64_t count) {
  return count == kLanes<T> ? load(from) : load_first(from, count);
}

template <class T>
CWT_INLINE void store(T* to, Vector<T> value, int64_t count) {
  count == kLanes<T> ? store(to, value) : store_first(to, value, count);
}

// Calls visit(first, count) for each vector's worth of `size` elements.
template <class T, class Visit>
CWT_INLINE void for_each_vector(int64_t size, Visit visit) {
  int64_t first = 0;
  for (; first + kLanes<T> <= size; first += kLanes<T>) visit(first, kLanes<T>);
  if (size % kLanes<T> > 0) visit(first, size % kLanes<T>);
}

// The same for some rows: visit(row, first, count). A loop over one or two vectors is mostly
// overhead, so narrow rows go column by column, as does the last, partial vector of any rows.
template <class T, class Visit>
CWT_INLINE void for_each_vector(Range rows, int64_t size, Visit visit) {
  const int64_t whole = size > 2 * kLanes<T> ? size / kLanes<T> * kLanes<T> : 0;
  for (int64_t row = rows.begin; whole > 0 && row < rows.end; ++row) {
    for (int64_t first = 0; first < whole; first += kLanes<T>) visit(row, first, kLanes<T>);
  }
  for_each_vector<T>(size - whole, [&](int64_t first, int64_t count) CWT_INLINE_LAMBDA {
    for (int64_t row = rows.begin; row < rows.end; ++row) visit(row, whole + first, count);
  });
}

// A NaN passes: x86's min and max return their second operand for one.
template <class V>
CWT_INLINE V clamp_magnitude(V value, Element<V> limit) {
  const V high = splat(limit), low = -high;
#if defined(__AVX512F__)
  if constexpr (sizeof(limit) == 4)
    return _mm512_maskz_min_ps(-1, high, _mm512_maskz_max_ps(-1, low, value));
#elif defined(__AVX2__)
  if constexpr (sizeof(limit) == 4) return _mm256_min_ps(high, _mm256_max_ps(low, value));
#endif
  value = low > value ? low : value;
  return high < value ? high : value;
}

// Each lane takes lane Pick()(lane) of `a` and `b`, read end to end.
template <class V, class Pick>
CWT_INLINE V shuffle(V a, V b, Pick) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) CWT_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick()(kLane)...);
#else
    return __builtin_shuffle(a, b, Bits<Element<V>>{Pick()(kLane)...});
#endif
  }(std::make_index_sequence<kLanes<Element<V>>>());
}

// AVX2 has quick shuffles only within each half of a vector, and of whole halves.
constexpr int kHalves = kVectorBytes == 32 ? 2 : 1;

// The even (kFirst = 0) or odd (1) lanes of `a`, then those of `b`, in each half apart.
template <int kFirst, class V>
CWT_INLINE V alternate_lanes(V a, V b) {
  return shuffle(a, b, [](size_t lane) {
    constexpr size_t kAll = kLanes<Element<V>>, kHalf = kAll / kHalves;
    const size_t from = lane % kHalf * 2 + kFirst;
    return from / kHalf * kAll + lane / kHalf * kHalf + from % kHalf;
  });
}

// The first (kFirst = 0) or second (1) half of `a`, then that of `b`.
template <int kFirst, class V>
CWT_INLINE V alternate_halves(V a, V b) {
  return shuffle(a, b, [](size_t lane) {
    constexpr size_t kHalf = kLanes<Element<V>> / 2;
    return (lane / kHalf * 2 + kFirst) * kHalf + lane % kHalf;
  });
}

// Combines each kCount adjacent lanes, and leaves the result in all of them.
template <int kCount, class V, class Combine>
CWT_INLINE V reduce(V value, Combine combine) {
  value = combine(value, shuffle(value, value, [](size_t lane) { return lane ^ kCount / 2; }));
  if constexpr (kCount > 2) return reduce<kCount / 2>(value, combine);
  return value;
}

// Afterwards `rows`, read end to end, holds one column after another.
template <class V, int kCount>
CWT_INLINE void transpose(V (&rows)[kCount]) {
  constexpr int kRounds = kCount > 1 ? __builtin_ctz(kLanes<Element<V>>) : 0;
  CWT_UNROLL for (int round = 1; round <= kRounds; ++round) {
    const bool halves = kHalves > 1 && round == kRounds;
    V next[kCount];
    CWT_UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
      const V a = rows[2 * pair], b = rows[2 * pair + 1];
      next[pair] = halves ? alternate_halves<0>(a, b) : alternate_lanes<0>(a, b);
      next[kCount / 2 + pair] = halves ? alternate_halves<1>(a, b) : alternate_lanes<1>(a, b);
    }
    CWT_UNROLL for (int row = 0; row < kCount; ++row) rows[row] = next[row];
  }
}

// The sums of each kCount adjacent lanes of that many `rows`, read end to end.
template <int kCount, class V>
CWT_INLINE V sum_each(const V* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    const V a = sum_each<kCount / 2>(rows), b = sum_each<kCount / 2>(rows + kCount / 2);
    const auto sums = Vector<double>(alternate_lanes<0>(a, b) + alternate_lanes<1>(a, b));
    return V(shuffle(sums, sums,
                     [](size_t lane) { return kHalves > 1 ? lane % 2 * 2 + lane / 2 : lane; }));
  }
}

}  // namespace cwt::cpu::CWT_ISA
