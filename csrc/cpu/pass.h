// The tensors that each pass reads and writes besides those of the Problem.
#pragma once

#include <vector>

#include "core/problem.h"
#include "cpu/packed_weights.h"

namespace cwt::cpu {

struct ForwardPass {
  const Problem& problem;
  View output, h_n, c_n;
  View reserve;  // absent for inference
  PackedWeights* frozen = nullptr;
  bool spare_adders = false;  // whether the processor adds vectors beside its multiply-adds

  // Whether 16 bits or fewer were asked for.
  bool is_coarse() const {
    return frozen ? frozen->precision != Precision::kFloat32 : problem.lowered;
  }

  // Refuses views that a kernel could not use safely. The stack has checked the reserve.
  void check() const;
  bool has_separate_directions() const { return true; }
};

struct BackwardPass {
  const Problem& problem;
  View reserve;
  View d_output, d_h_n, d_c_n;  // each may be absent, for zeros
  View d_input, d_h0, d_c0;     // each may be absent, if not wanted
  Parameters d_parameters[2];   // likewise

  bool wants_weights() const { return d_parameters[0].input.given; }
  void check() const;
  // The second direction adds to the gradient of the input that the first has written.
  bool has_separate_directions() const { return !d_input; }
};

}  // namespace cwt::cpu
