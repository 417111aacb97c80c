// A stack of layers in one call. Their weights and states come one after another, and so do their
// reserves, which are followed by the outputs of all but the last.
#pragma once

#include <vector>

#include "cpu/pass.h"

namespace cwt::cpu {

struct Stack {
  const LayerConfig& config;
  View input, batch_sizes, h0, c0;
  const std::vector<View>& weights;
  int64_t layers, directions, clock;
  bool lowered;  // see Problem
};

struct StackOutputs {
  View output, h_n, c_n;
};

struct StackGradients {
  View input, h0, c0;
  const std::vector<View>& weights;
};

// Inference has no reserve, and may have frozen weights.
void forward(const Stack& stack, const StackOutputs& outputs, const View& reserve,
             PackedWeights* frozen, int64_t threads);

void backward(const Stack& stack, const View& reserve, const StackOutputs& d_outputs,
              const StackGradients& gradients, int64_t threads);

}  // namespace cwt::cpu
