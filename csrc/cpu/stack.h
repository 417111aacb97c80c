// Inference through a stack of layers, in one call.
#pragma once

#include <vector>

#include "cpu/pass.h"

namespace cwt::cpu {

// The layers' states and weights come one after another.
struct StackPass {
  const LayerConfig& config;
  View input, batch_sizes, h0, c0;
  const std::vector<View>& weights;
  int64_t layers, directions, clock;
  View output, h_n, c_n;
  PackedWeights* frozen;  // or none
};

void run(const StackPass& pass, int64_t threads);

}  // namespace cwt::cpu
