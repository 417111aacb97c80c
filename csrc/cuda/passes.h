// What the bindings call. A pass only queues work on the stream; it never waits for it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cuda/device.h"

namespace cwt::cuda {

template <class Pointer>
struct Matrix {
  Pointer data;
  int64_t rows, columns, row_stride, column_stride;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// What a pass borrows from torch: its allocator and its cuBLAS.
class Library {
 public:
  const int64_t min_product;  // in multiply-adds; a smaller one costs less than calling torch

  explicit Library(int64_t min_product) : min_product(min_product) {}
  virtual ~Library() = default;

  // Called once in a pass. The memory lasts until the pass returns.
  virtual View allocate_scratch(int64_t count) = 0;

  // out = left × right, each within the scratch or the reserve.
  virtual void multiply(const Matrix<void*>& left, const Matrix<void*>& right,
                        const Matrix<void*>& out) = 0;
};

// A pass's results or their gradients.
struct Results {
  View output, h_n, c_n;
};

// Absent where not wanted.
struct Gradients {
  View input, h0, c0;
  Parameters parameters[2];
};

template <class T>
void forward(const Problem& problem, const Results& results, const View& reserve,
             const Stream& stream, Library& library);

template <class T>
void backward(const Problem& problem, const View& reserve, const Results& upstream,
              const Gradients& gradients, const Stream& stream, Library& library);

// Whether every recurrent band's weights stay in registers and shared memory through both passes.
bool fits_on_chip(const LayerConfig& config, int scalar_bytes, int device);

// Throws if the device cannot run this build's kernels.
void check_kernels(int device);

}  // namespace cwt::cuda
