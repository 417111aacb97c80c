// Products in the cuBLAS that torch has loaded, on torch's handle. `torch.mm` can take TF32 only
// from a process-wide switch, and each call would go through Python.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "core/require.h"
#include "core/view.h"

namespace cwt::cuda {

CWT_INLINE int element_bytes(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

// Row-major, or column-major if `by_column`.
struct Matrix {
  void* data;
  int rows, columns, stride;
  bool by_column = false;

  Matrix transposed() const { return {data, columns, rows, stride, !by_column}; }
};

struct Cublas {
  // cublasGemmEx. Its header is not part of every nvcc installation.
  using Gemm = int (*)(void* handle, int transa, int transb, int m, int n, int k, const void* alpha,
                       const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                       const void* beta, void* c, int c_type, int ldc, int compute_type, int algo);
  enum DataType { kR32F = 0, kR64F = 1, kR16F = 2, kR16BF = 14 };
  enum ComputeType { k32F = 68, k64F = 70, k32FFastTf32 = 77 };
  static constexpr int kDefaultAlgorithm = -1;

  Gemm gemm = nullptr;
  void* handle = nullptr;  // torch has set its stream and its workspace

  // out = left × right, with factors in `dtype` and a row-major `out` in T.
  template <class T>
  void multiply(const Matrix& left, const Matrix& right, const Matrix& out, Dtype dtype,
                bool tf32) const {
    const bool wide = dtype == Dtype::kFloat64, single = dtype == Dtype::kFloat32;
    const int type = wide ? kR64F : single ? kR32F : dtype == Dtype::kFloat16 ? kR16F : kR16BF;
    const int compute = wide ? k64F : single && tf32 ? k32FFastTf32 : k32F;
    const T one = 1, zero = 0;
    // cuBLAS is column-major, so it is asked for the transpose.
    const int status =
        gemm(handle, right.by_column, left.by_column, out.columns, out.rows, left.columns, &one,
             right.data, type, right.stride, left.data, type, left.stride, &zero, out.data,
             wide ? kR64F : kR32F, out.stride, compute, kDefaultAlgorithm);
    require(status == 0, "cuBLAS could not multiply: status ", status);
  }
};

}  // namespace cwt::cuda
