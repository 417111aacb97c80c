// Kernels compute in T, float or double. Half precision is for storage and for products' operands.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "core/view.h"
#include "cuda/device.h"

#define CWT_DEVICE __device__ __forceinline__

namespace cwt::cuda {

struct Math {
  static CWT_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1.0f, 1.0f + __expf(-x));  // two special-function instructions
#else
    return 1.0f / (1.0f + expf(-x));
#endif
  }
  static CWT_INLINE double sigmoid(double x) { return 1.0 / (1.0 + ::exp(-x)); }
  static CWT_INLINE float tanh(float x) { return tanhf(x); }
  static CWT_INLINE double tanh(double x) { return ::tanh(x); }

  template <class T>
  static CWT_INLINE T gate(T value, T sign) {
    return sign <= 0 ? T{0} : value;
  }
};

// Four numbers that move in one instruction.
template <class T>
struct alignas(16) Quad {
  T at[4];

  CWT_DEVICE void add(const Quad& other, T factor = 1) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] += other.at[i] * factor;
  }

  CWT_DEVICE T sum() const { return (at[0] + at[1]) + (at[2] + at[3]); }
};

template <class Element>
struct alignas(sizeof(Element) == 2 ? 8 : 16) Four {
  Element at[4];
};

// Numbers that are stored in the call's dtype.
template <class T>
struct Array {
  static constexpr bool kFloat = std::is_same_v<T, float>;
  using Raw = std::conditional_t<kFloat, uint32_t, double>;

  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  // Converting waits for the load, so a prefetch takes these two steps apart.
  CWT_DEVICE Raw raw(int64_t at) const {
    if (kFloat && dtype != Dtype::kFloat32) return static_cast<uint16_t*>(data)[at];
    return static_cast<Raw*>(data)[at];
  }

  CWT_DEVICE T value(Raw raw) const {
    if constexpr (kFloat) {
      if (dtype == Dtype::kFloat16) return __half2float(__ushort_as_half(raw));
      return __uint_as_float(dtype == Dtype::kBfloat16 ? raw << 16 : raw);
    } else {
      return raw;
    }
  }

  CWT_DEVICE T load(int64_t at) const { return value(raw(at)); }

  CWT_DEVICE void store(int64_t at, T value) const {
    with_element([&](auto* elements, auto convert) { elements[at] = convert(value); });
  }

  // `at` is a multiple of four.
  CWT_DEVICE void store(int64_t at, const Quad<T>& values) const {
    with_element([&](auto* elements, auto convert) {
      const T(&v)[4] = values.at;
      *reinterpret_cast<Four<decltype(convert(v[0]))>*>(elements + at) = {
          {convert(v[0]), convert(v[1]), convert(v[2]), convert(v[3])}};
    });
  }

 private:
  template <class Use>
  CWT_DEVICE void with_element(Use use) const {
    if (kFloat && dtype == Dtype::kFloat16) {
      use(static_cast<__half*>(data), [](float x) { return __float2half(x); });
    } else if (kFloat && dtype == Dtype::kBfloat16) {
      use(static_cast<__nv_bfloat16*>(data), [](float x) { return __float2bfloat16(x); });
    } else {
      use(static_cast<T*>(data), [](T x) { return x; });
    }
  }
};

// One of the caller's tensors, of up to three dimensions. An absent one reads as zeros.
template <class T>
struct Tensor {
  Array<T> array;
  int64_t outer_stride = 0, row_stride = 0, column_stride = 0;

  Tensor() = default;

  // Packed rows take the first row of a position as their outer index.
  Tensor(const View& view) : array{view.data, view.dtype} {
    if (!view) return;
    outer_stride = view.strides[0];
    row_stride = view.strides[view.rank == 3 ? 1 : 0];
    column_stride = view.strides[view.rank - 1];
  }

  CWT_INLINE bool given() const { return array.data != nullptr; }

  CWT_DEVICE int64_t offset(int64_t outer, int64_t row, int64_t column) const {
    return outer * outer_stride + row * row_stride + column * column_stride;
  }

  CWT_DEVICE T load(int64_t outer, int64_t row, int64_t column) const {
    return given() ? array.load(offset(outer, row, column)) : 0;
  }

  CWT_DEVICE void store(int64_t outer, int64_t row, int64_t column, T value) const {
    if (given()) array.store(offset(outer, row, column), value);
  }
};

// The sum of `count` numbers that lie `stride` apart, always in the same order.
template <class T>
CWT_DEVICE T sum_parts(const T* first, int count, int64_t stride) {
  T total = 0;
#pragma unroll 8
  for (int part = 0; part < count; ++part) total += first[part * stride];
  return total;
}

}  // namespace cwt::cuda
