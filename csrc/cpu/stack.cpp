#include "cpu/stack.h"

#include <optional>

#include "cpu/buffer.h"
#include "cpu/dispatch.h"
#include "cpu/reserve.h"

namespace cwt::cpu {
namespace {

// Finds each layer's part of a stack's tensors.
class Layers {
 public:
  Layers(const Stack& stack, const View& reserve)
      : stack_(stack), reserve_(reserve), first_(build(0, stack.input)), between_(stack.input) {
    const int64_t width = stack.directions * stack.config.hidden_size;
    require(first_.total_rows < kMaxTime / 64 / width / stack.layers, "the output is too large");
    if (stack.lowered) between_.dtype = Dtype::kBfloat16;
    between_.shape[between_.rank - 1] = width;
    for (int axis = between_.rank - 1; axis >= 0; --axis) {
      between_.strides[axis] = between_size_;
      between_size_ *= between_.shape[axis];
    }
    if (!reserve) return;
    each_reserve_ = reserve_size(first_);
    const Dtype dtype = stack.input.dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
    reserve.expect_contiguous("reserve", dtype, kHost,
                              {stack.layers * (each_reserve_ + between_size_) - between_size_});
  }

  // It lasts until the next is asked for.
  const Problem& problem(int64_t layer) {
    return layer == 0 ? first_ : later_.emplace(build(layer, output_of(layer - 1)));
  }

  View state(View all, int64_t layer) const {
    require(all.shape[0] % stack_.layers == 0, "each layer needs its state");
    all.shape[0] /= stack_.layers;
    all.data = all.at(layer * all.shape[0] * all.strides[0]);
    return all;
  }

  std::span<const View> weights(std::span<const View> all, int64_t layer) const {
    require(stack_.layers >= 1 && std::ssize(all) % stack_.layers == 0,
            "each layer needs its weights");
    return all.subspan(all.size() / stack_.layers * layer, all.size() / stack_.layers);
  }

  View reserve(int64_t layer) const {
    View own = reserve_;
    own.data = reserve_.at(layer * each_reserve_);
    own.shape[0] = each_reserve_;
    return own;
  }

  View output_of(int64_t layer) {
    return reserve_ ? between(reserve_.at(stack_.layers * each_reserve_ + layer * between_size_))
                    : spare(layer);
  }

  // For what passes between a layer and the next, and is then no longer needed.
  View spare(int64_t layer) {
    std::optional<Buffer>& buffer = spares_[layer % 2];
    if (!buffer) buffer.emplace(between_size_ * between_.element_bytes());
    return between(buffer->as<void>());
  }

 private:
  const Stack& stack_;
  const View reserve_;
  const Problem first_;
  std::optional<Problem> later_;
  View between_;
  int64_t between_size_ = 1, each_reserve_ = 0;
  std::optional<Buffer> spares_[2];

  Problem build(int64_t layer, const View& input) const {
    const std::span<const View> own = weights(stack_.weights, layer);
    return {stack_.config,           input, stack_.batch_sizes, state(stack_.h0, layer),
            state(stack_.c0, layer), own,   stack_.directions,  stack_.clock,
            stack_.lowered};
  }

  View between(void* data) const {
    View view = between_;
    view.data = data;
    return view;
  }
};

}  // namespace

void forward(const Stack& stack, const StackOutputs& outputs, const View& reserve,
             PackedWeights* frozen, int64_t threads) {
  require(!frozen || (stack.input.dtype == Dtype::kFloat32 && !stack.lowered && !reserve),
          "frozen layers only infer, in float32");
  Layers layers(stack, reserve);
  for (int64_t layer = 0; layer < stack.layers; ++layer) {
    const View output = layer + 1 == stack.layers ? outputs.output : layers.output_of(layer);
    run(ForwardPass{layers.problem(layer), output, layers.state(outputs.h_n, layer),
                    layers.state(outputs.c_n, layer), layers.reserve(layer), frozen},
        threads);
  }
}

void backward(const Stack& stack, const View& reserve, const StackOutputs& d_outputs,
              const StackGradients& gradients, int64_t threads) {
  require(reserve.given, "reserve is missing");
  Layers layers(stack, reserve);
  View d_output = d_outputs.output;
  for (int64_t layer = stack.layers - 1; layer >= 0; --layer) {
    const auto own = [&](const View& state) { return layers.state(state, layer); };
    const View d_input = layer == 0 ? gradients.input : layers.spare(layer - 1);
    BackwardPass pass{layers.problem(layer), layers.reserve(layer), d_output,
                      own(d_outputs.h_n),    own(d_outputs.c_n),    d_input,
                      own(gradients.h0),     own(gradients.c0),     {}};
    if (!gradients.weights.empty()) {
      pass.problem.read_parameters(layers.weights(gradients.weights, layer), pass.d_parameters);
    }
    run(pass, threads);
    d_output = d_input;
  }
}

}  // namespace cwt::cpu
