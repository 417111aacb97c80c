// The module cwt_ext._cuda: check the arguments, release the GIL, queue the kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/passes.h"
#include "python/view_caster.h"

namespace py = pybind11;

namespace cwt::cuda {
namespace {

using Views = std::vector<View>;

// Calls back into a `_Workspace` of backends/cuda.py.
class TorchLibrary : public Library {
 public:
  TorchLibrary(py::handle workspace, int64_t min_product, const View& reserve)
      : Library(min_product), workspace_(workspace), reserve_(reserve) {}

  View allocate_scratch(int64_t count) override {
    const py::gil_scoped_acquire locked;
    return scratch_ = workspace_.attr("allocate_scratch")(count).cast<View>();
  }

  void multiply(const Matrix<void*>& left, const Matrix<void*>& right,
                const Matrix<void*>& out) override {
    const py::gil_scoped_acquire locked;
    workspace_.attr("multiply")(locate(left), locate(right), locate(out));
  }

 private:
  py::handle workspace_;
  View reserve_, scratch_;

  py::tuple locate(const Matrix<void*>& matrix) const {
    const auto index_in = [&](const View& buffer) {
      const uintptr_t bytes =
          reinterpret_cast<uintptr_t>(matrix.data) - reinterpret_cast<uintptr_t>(buffer.data);
      return bytes / (buffer.dtype == Dtype::kFloat64 ? sizeof(double) : sizeof(float));
    };
    const bool in_scratch = index_in(scratch_) < static_cast<uintptr_t>(scratch_.shape[0]);
    return py::make_tuple(in_scratch, index_in(in_scratch ? scratch_ : reserve_),
                          py::make_tuple(matrix.rows, matrix.columns),
                          py::make_tuple(matrix.row_stride, matrix.column_stride));
  }
};

bool in_double(const Problem& problem) {
  require(problem.config.cell != Cell::kGru, "the CUDA kernels do not take the GRU cell");
  require(problem.input.dtype != Dtype::kInt64, "input must be floating-point");
  return problem.input.dtype == Dtype::kFloat64;
}

// Kernels skip an absent tensor, and reach a given one through its strides.
void check_given(const Problem& problem, const Results& results) {
  const int64_t width = problem.directions * problem.config.hidden_size;
  if (results.output) problem.expect_sequence("output", results.output, width);
  if (results.h_n) problem.expect_state("h_n", results.h_n);
  if (results.c_n) problem.expect_state("c_n", results.c_n);
}

void run_forward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                 const Views& weights, int64_t directions, int64_t clock, View output, View h_n,
                 View c_n, View reserve, py::handle workspace, int64_t min_product,
                 uintptr_t stream) {
  const Problem problem(config, input, batch_sizes, h0, c0, weights, directions, clock);
  const Results results{output, h_n, c_n};
  check_given(problem, results);
  const auto pass = in_double(problem) ? forward<double> : forward<float>;
  TorchLibrary library(workspace, min_product, reserve);
  const py::gil_scoped_release unlocked;
  pass(problem, results, reserve, Stream(input.device, stream), library);
}

void run_backward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                  const Views& weights, int64_t directions, int64_t clock, View reserve,
                  View d_output, View d_h_n, View d_c_n, View d_input, View d_h0, View d_c0,
                  const Views& d_weights, py::handle workspace, int64_t min_product,
                  uintptr_t stream) {
  const Problem problem(config, input, batch_sizes, h0, c0, weights, directions, clock);
  const Results upstream{d_output, d_h_n, d_c_n};
  check_given(problem, upstream);
  Gradients gradients{d_input, d_h0, d_c0, {}};
  if (d_input) problem.expect_sequence("the gradient of input", d_input, problem.input_size);
  if (d_h0) problem.expect_state("the gradient of h0", d_h0);
  if (d_c0) problem.expect_state("the gradient of c0", d_c0);
  if (!d_weights.empty()) problem.read_parameters(d_weights, gradients.parameters);
  const auto pass = in_double(problem) ? backward<double> : backward<float>;
  TorchLibrary library(workspace, min_product, reserve);
  const py::gil_scoped_release unlocked;
  pass(problem, reserve, upstream, gradients, Stream(input.device, stream), library);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::class_<LayerConfig>(module, "LayerConfig", py::module_local())
      .def(py::init<const std::string&, const std::vector<int64_t>&, const std::vector<int64_t>&,
                    bool>());
  module.def("forward", run_forward);
  module.def("backward", run_backward);
  module.def("fits_on_chip", [](const LayerConfig& config, bool float64, int device) {
    return config.cell != Cell::kGru &&
           fits_on_chip(config, float64 ? sizeof(double) : sizeof(float), device);
  });
  module.def("check_kernels", check_kernels);
  module.attr("architectures") = CWT_CUDA_ARCHITECTURES;
}

}  // namespace cwt::cuda
