#include "cpu/pass.h"

namespace cwt::cpu {
namespace {

void check_dense(const char* name, const View& view) {
  require(view.contiguous(), name, " must be contiguous");
}

void check_type(const Problem& problem) {
  require(problem.input.device == kHost, "the CPU kernels take only CPU tensors");
  require(problem.input.dtype != Dtype::kFloat16 && problem.input.dtype != Dtype::kInt64,
          "the CPU kernels take only bfloat16, float32 and float64");
}

void check_output(const Problem& problem, const char* name, const View& view) {
  problem.expect_sequence(name, view, problem.directions * problem.config.hidden_size);
}

void check_written_state(const Problem& problem, const char* name, const View& view) {
  problem.expect_state(name, view);
  check_dense(name, view);
}

}  // namespace

void ForwardPass::check() const {
  check_type(problem);
  check_output(problem, "output", output);
  check_dense("output", output);
  check_written_state(problem, "h_n", h_n);
  if (problem.config.cell == Cell::kLstm) check_written_state(problem, "c_n", c_n);
}

void BackwardPass::check() const {
  check_type(problem);
  if (d_output) check_output(problem, "output's gradient", d_output);
  if (d_h_n) problem.expect_state("h_n's gradient", d_h_n);
  if (d_c_n) problem.expect_state("c_n's gradient", d_c_n);
  if (d_input) {
    problem.expect_sequence("input's gradient", d_input, problem.input_size);
    check_dense("input's gradient", d_input);
  }
  require((problem.h0 || !d_h0) && (problem.c0 || !d_c0), "a state not given has no gradient");
  if (d_h0) check_written_state(problem, "h0's gradient", d_h0);
  if (d_c0) check_written_state(problem, "c0's gradient", d_c0);
}

}  // namespace cwt::cpu
