// The arguments of one call of one layer. Building a Problem checks them, so that kernels need not.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/layer_config.h"
#include "core/schedule.h"
#include "core/view.h"

namespace cwt {

// One direction's parameters, or their gradients, laid out as in nn.LSTM.
struct Parameters {
  View input, hidden, input_bias, hidden_bias;
};

class Problem {
 public:
  const LayerConfig& config;
  View input;   // (steps, batch, input_size), or packed (total_rows, input_size)
  View h0, c0;  // (directions, batch, hidden); absent for a zero state
  int64_t clock, directions;
  bool lowered;
  int64_t steps = 0, batch = 0, total_rows = 0, input_size = 0;
  bool bias = false;
  Parameters parameters[2];

  // A `lowered` call is in bfloat16, and any of its tensors may be float32, as under autocast.
  Problem(const LayerConfig& config, const View& input, const View& batch_sizes, const View& h0,
          const View& c0, std::span<const View> weights, int64_t directions, int64_t clock,
          bool lowered = false)
      : config(config),
        input(input),
        h0(h0),
        c0(c0),
        clock(clock),
        directions(directions),
        lowered(lowered) {
    require(input.dtype == dtype_for(input), "input has the wrong dtype");
    require(directions == 1 || directions == 2, "a layer has 1 or 2 directions, not ", directions);
    require(clock >= 0 && clock <= kMaxTime, "clock must be from 0 to 2^62, not ", clock);
    read_sizes(batch_sizes);
    require(config.cell == Cell::kLstm ? h0.given == c0.given : !c0,
            "c0 goes with h0, and only for the LSTM cell");
    if (h0) expect_state("h0", h0);
    if (c0) expect_state("c0", c0);
    bias = static_cast<int64_t>(weights.size()) == 4 * directions;
    read_parameters(weights, parameters);
  }

  bool packed() const { return !first_rows_.empty(); }
  Schedule schedule(int64_t direction) const { return {steps, clock, direction == 1}; }

  // How many rows of the batch reach a position. They are always the first ones.
  int64_t rows(int64_t position) const {
    return packed() ? first_rows_[position + 1] - first_rows_[position] : batch;
  }

  // Where a row of a position starts in a tensor that is shaped like the input.
  int64_t offset(const View& sequence, int64_t position, int64_t row) const {
    return packed() ? (first_rows_[position] + row) * sequence.strides[0]
                    : position * sequence.strides[0] + row * sequence.strides[1];
  }

  void expect_sequence(const char* name, const View& view, int64_t width) const {
    if (packed()) {
      view.expect(name, dtype_for(view), input.device, {total_rows, width});
    } else {
      view.expect(name, dtype_for(view), input.device, {steps, batch, width});
    }
  }

  void expect_state(const char* name, const View& view) const {
    view.expect(name, dtype_for(view), input.device, {directions, batch, config.hidden_size});
  }

  void read_parameters(std::span<const View> views, Parameters (&result)[2]) const {
    const int64_t each = bias ? 4 : 2, gate_rows = config.gates() * config.hidden_size;
    require(static_cast<int64_t>(views.size()) == each * directions,
            "each direction needs two weight matrices and either two biases or none");
    const Dtype dtype = dtype_for(views[0]);
    for (int64_t direction = 0; direction < directions; ++direction) {
      const View* own = views.data() + each * direction;
      own[0].expect_contiguous("weight_ih", dtype, input.device, {gate_rows, input_size});
      own[1].expect_contiguous("weight_hh", dtype, input.device, {gate_rows, config.hidden_size});
      if (bias) {
        own[2].expect_contiguous("bias_ih", dtype, input.device, {gate_rows});
        own[3].expect_contiguous("bias_hh", dtype, input.device, {gate_rows});
      }
      result[direction] = {own[0], own[1], bias ? own[2] : View{}, bias ? own[3] : View{}};
    }
  }

 private:
  std::vector<int64_t> first_rows_;  // of each position among packed rows, then their total

  Dtype dtype_for(const View& view) const {
    if (!lowered) return input.dtype;
    return view.dtype == Dtype::kFloat32 ? view.dtype : Dtype::kBfloat16;
  }

  void read_sizes(const View& batch_sizes) {
    const int rank = batch_sizes ? 2 : 3;
    require(input.rank == rank, "input must have ", rank, " dimensions, not ", input.rank);
    input_size = input.shape[rank - 1];
    require(input_size >= 1 && input_size <= kMaxUnits, "input must have from 1 to ", kMaxUnits,
            " columns, not ", input_size);
    steps = batch_sizes ? batch_sizes.shape[0] : input.shape[0];
    require(steps >= 1 && steps < kMaxTime, "a sequence must have at least one step");
    if (batch_sizes) {
      read_batch_sizes(batch_sizes);
    } else {
      batch = input.shape[1];
      total_rows = steps * batch;
    }
  }

  void read_batch_sizes(const View& batch_sizes) {
    batch_sizes.expect("batch_sizes", Dtype::kInt64, kHost, {steps});
    first_rows_.push_back(0);
    int64_t previous = input.shape[0];
    for (int64_t position = 0; position < steps; ++position) {
      const int64_t size = batch_sizes.as<int64_t>()[position * batch_sizes.strides[0]];
      require(size >= 1 && size <= previous && size <= input.shape[0] - total_rows,
              "batch_sizes must be positive, never increase, and sum to the input's rows");
      total_rows += size;
      first_rows_.push_back(total_rows);
      previous = size;
    }
    require(total_rows == input.shape[0], "batch_sizes sum to ", total_rows, ", but the input has ",
            input.shape[0], " rows");
    batch = rows(0);
  }
};

}  // namespace cwt
