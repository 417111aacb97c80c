// Stands in for `mma.sync` and for cublasGemmEx.
#pragma once

#include <bit>
#include <initializer_list>
#include <string_view>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "gpu.h"

namespace emulation {

// Which element of a matrix a lane's value is. These are not the kernels' formulas, but the
// (thread, value) layouts of CUTLASS's cute/atom/mma_traits_sm80.hpp: a lane is split as (4, 8) and
// a value into bits, and each digit has a stride in the column-major matrix.
struct FragmentLayout {
  int lane_strides[2], value_strides[3];

  int element(char operand, int lane, int value) const {
    if (emulated_gpu.transposed == operand) lane = lane % 8 * 4 + lane / 8;
    int element = lane % 4 * lane_strides[0] + lane / 4 * lane_strides[1];
    for (int bit = 0; bit < 3; ++bit) element += (value >> bit & 1) * value_strides[bit];
    return element;
  }
};

constexpr FragmentLayout kHalfA{{32, 1}, {16, 8, 128}}, kHalfB{{16, 1}, {8, 64}};
constexpr FragmentLayout kTf32A{{16, 1}, {8, 64}}, kTf32B{{8, 1}, {32}};
constexpr FragmentLayout kAccumulator{{32, 1}, {16, 8}};

inline float truncate_to_tf32(uint32_t bits) { return std::bit_cast<float>(bits & ~0x1fffu); }

inline void mma(std::string_view shape, std::string_view type, float (&c)[4],
                const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const bool tf32 = type == "tf32", bfloat = type == "bf16";
  if (shape != (tf32 ? "m16n8k8" : "m16n8k16") || emulated_gpu.architecture < 80) {
    fault = "illegal instruction";
  }
  const auto unpack = [&](const uint32_t* words, int value) {
    if (tf32) return truncate_to_tf32(words[value]);
    const uint16_t bits = words[value / 2] >> value % 2 * 16;
    return bfloat ? __bfloat162float({bits}) : __half2float({bits});
  };
  Warp& warp = own_warp();
  const int lane = self->index % 32, turn = self->warp_barriers % 2, depth = tf32 ? 8 : 16;
  const uint32_t b[] = {b0, b1};
  for (int value = 0; value < depth / 2; ++value) {
    const int element = (tf32 ? kTf32A : kHalfA).element('A', lane, value);
    warp.a[turn][element % 16][element / 16] = unpack(a, value);
  }
  for (int value = 0; value < depth / 4; ++value) {
    const int element = (tf32 ? kTf32B : kHalfB).element('B', lane, value);
    warp.b[turn][element % 8][element / 8] = unpack(b, value);
  }
  sync_warp();
  for (int value = 0; value < 4; ++value) {
    const int element = kAccumulator.element('C', lane, value);
    const float *row = warp.a[turn][element % 16], *column = warp.b[turn][element / 16];
    c[value] = std::inner_product(row, row + depth, column, c[value]);
  }
}

// Column-major, with cuBLAS's own codes for types. It also insists on the alignment of operands
// that tensor cores want.
extern "C" __attribute__((visibility("default"), used)) inline int emulated_gemm(
    void*, int transa, int transb, int m, int n, int k, const void* alpha, const void* a,
    int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c, int c_type,
    int ldc, int compute_type, int algo) {
  const bool wide = a_type == 1, tf32 = compute_type == 77;
  const auto load = [&](const void* data, int type, long at) -> double {
    if (type == 2) return __half2float(static_cast<const __half*>(data)[at]);
    if (type == 14) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
    return type == 1 ? static_cast<const double*>(data)[at] : static_cast<const float*>(data)[at];
  };
  const bool supported = a_type == b_type && c_type == (wide ? 1 : 0) && algo == -1 &&
                         compute_type == (wide                  ? 70
                                          : a_type == 0 && tf32 ? 77
                                                                : 68);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0 &&
      (lda | ldb) % 8 == 0;
  if (!supported || !aligned || load(alpha, c_type, 0) != 1 || load(beta, c_type, 0) != 0)
    return 15;
  if (std::min({m, n, k}) < 1 || lda < (transa ? k : m) || ldb < (transb ? n : k) || ldc < m)
    return 7;

  const auto lines = [&](const void* data, int count, long line_stride, long inner_stride) {
    std::vector<double> values;
    for (long at = 0; at < long{count} * k; ++at) {
      const double value = load(data, a_type, at / k * line_stride + at % k * inner_stride);
      const bool rounded = tf32 && std::isfinite(value);
      values.push_back(rounded ? truncate_to_tf32(std::bit_cast<uint32_t>(float(value)) + 0x1000)
                               : value);
    }
    return values;
  };
  const auto rows = lines(a, m, transa ? lda : 1, transa ? 1 : lda);
  const auto columns = lines(b, n, transb ? 1 : ldb, transb ? ldb : 1);
  for (long j = 0; j < n; ++j) {
    for (long i = 0; i < m; ++i) {
      const double* row = rows.data() + i * k;
      const double sum = std::inner_product(row, row + k, columns.data() + j * k, 0.0);
      if (wide) static_cast<double*>(c)[i + j * ldc] = sum;
      if (!wide) static_cast<float*>(c)[i + j * ldc] = sum;
    }
  }
  ++emulated_gpu.cublas_calls;
  emulated_gpu.cublas_work += long{m} * n * k;
  return 0;
}

}  // namespace emulation
