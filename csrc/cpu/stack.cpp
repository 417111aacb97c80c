#include "cpu/stack.h"

#include <optional>

#include "cpu/buffer.h"
#include "cpu/dispatch.h"

namespace cwt::cpu {
namespace {

// One layer's part of the states of all.
View layer_state(View state, int64_t layer, int64_t layers) {
  require(state.shape[0] % layers == 0, "each layer needs its state");
  state.shape[0] /= layers;
  state.data = state.at(layer * state.shape[0] * state.strides[0]);
  return state;
}

}  // namespace

void run(const StackPass& pass, int64_t threads) {
  const int64_t layers = pass.layers;
  require(layers >= 1 && !pass.weights.empty() && std::ssize(pass.weights) % layers == 0,
          "each layer needs its weights");
  require(!pass.frozen || pass.input.dtype == Dtype::kFloat32, "frozen layers take only float32");
  const size_t each = pass.weights.size() / layers;

  // Layers write to the output and to a spare buffer by turns, so that the last finds the output.
  std::optional<Buffer> spare;
  View input = pass.input;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto own = [&](const View& state) { return layer_state(state, layer, layers); };
    const Problem problem(pass.config, input, pass.batch_sizes, own(pass.h0), own(pass.c0),
                          std::span(pass.weights).subspan(layer * each, each), pass.directions,
                          pass.clock);
    ForwardPass forward{problem, pass.output, own(pass.h_n), own(pass.c_n), {}, pass.frozen};
    if ((layers - layer) % 2 == 0) {
      forward.check();
      if (!spare)
        spare.emplace(problem.total_rows * pass.directions * pass.config.hidden_size *
                      input.element_bytes());
      forward.output.data = spare->as<void>();
    }
    run(forward, threads);
    input = forward.output;
  }
}

}  // namespace cwt::cpu
