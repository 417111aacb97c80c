// What the bindings call. A pass only queues work on the stream; it never waits for it.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/problem.h"
#include "cuda/cublas.h"
#include "cuda/device.h"

namespace cwt::cuda {

// Both passes of a call must have the same `min_cublas_product`, which orders the reserve's rows.
struct Options {
  bool mma;                    // the time loop may run on tensor cores
  bool tf32;                   // float32 products may round their operands to TF32
  int64_t min_cublas_product;  // multiply-adds of a band; fewer cost less than calling cuBLAS
  int64_t min_scratch_bytes;   // inference may take this much, however small its output
};

// What a pass borrows from torch.
class Library {
 public:
  virtual ~Library() = default;

  // Called once in a pass. The memory lasts until the pass returns.
  virtual View allocate_scratch(int64_t count) = 0;

  virtual const Cublas& cublas() = 0;
};

struct Context {
  Stream stream;
  Options options;
  Library& library;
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

// Without a reserve, nothing is saved for `backward`.
template <class T>
void forward(const Problem& problem, const Results& results, const View& reserve,
             const Context& context);

template <class T>
void backward(const Problem& problem, const View& reserve, const Results& grad_outputs,
              const Gradients& gradients, const Context& context);

// (period, numbers that the reserve holds for each firing of that period), in one direction.
std::vector<std::pair<int64_t, int64_t>> record_widths(const LayerConfig& config);

// How each band would run: "parallel", "mma", "plain", "streamed" (the plain loop, with weights
// that do not fit on chip) or "stepwise".
std::vector<std::string> describe_methods(const LayerConfig& config, Dtype dtype,
                                          const Options& options, const Device& device);

}  // namespace cwt::cuda
