// The module cwt_ext._cuda: check the arguments, release the GIL, queue the kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cuda/passes.h"
#include "python/view_caster.h"

namespace py = pybind11;

namespace cwt::cuda {
namespace {

using Views = std::vector<View>;
using Settings = std::tuple<bool, bool, int64_t, int64_t>;  // the members of Options

Options options_from(const Settings& settings) {
  return std::apply([](auto... members) { return Options{members...}; }, settings);
}

// Calls back into a `_Library` of backends/native/cuda.py.
class TorchLibrary : public Library {
 public:
  explicit TorchLibrary(py::handle library) : library_(library) {}

  View allocate_scratch(int64_t count) override {
    const py::gil_scoped_acquire locked;
    return library_.attr("allocate_scratch")(count).cast<View>();
  }

  const Cublas& cublas() override {
    if (cublas_.gemm) return cublas_;
    const py::gil_scoped_acquire locked;
    const auto [gemm, handle] = library_.attr("cublas")().cast<std::pair<uintptr_t, uintptr_t>>();
    return cublas_ = {reinterpret_cast<Cublas::Gemm>(gemm), reinterpret_cast<void*>(handle)};
  }

 private:
  py::handle library_;
  Cublas cublas_;
};

void check_supported(Dtype dtype) {
  require(dtype != Dtype::kInt64, "input must be floating-point");
}

// Kernels skip an absent tensor, and reach a given one through its strides.
void check_call(const Problem& problem, const Results& results, const Device& device) {
  check_supported(problem.input.dtype);
  require(problem.input.device == device.index, "input is on the wrong device");
  const int64_t width = problem.directions * problem.config.hidden_size;
  if (results.output) problem.expect_sequence("output", results.output, width);
  if (results.h_n) problem.expect_state("h_n", results.h_n);
  if (results.c_n) problem.expect_state("c_n", results.c_n);
}

void run_forward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                 const Views& weights, int64_t directions, int64_t clock, View output, View h_n,
                 View c_n, View reserve, const Settings& settings, const Device& device,
                 uintptr_t stream, py::handle torch) {
  const Problem problem(config, input, batch_sizes, h0, c0, weights, directions, clock);
  const Results results{output, h_n, c_n};
  check_call(problem, results, device);
  const auto pass = input.dtype == Dtype::kFloat64 ? forward<double> : forward<float>;
  TorchLibrary library(torch);
  const py::gil_scoped_release unlocked;
  pass(problem, results, reserve, {Stream(device, stream), options_from(settings), library});
}

void run_backward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                  const Views& weights, int64_t directions, int64_t clock, View reserve,
                  View d_output, View d_h_n, View d_c_n, View d_input, View d_h0, View d_c0,
                  const Views& d_weights, const Settings& settings, const Device& device,
                  uintptr_t stream, py::handle torch) {
  const Problem problem(config, input, batch_sizes, h0, c0, weights, directions, clock);
  const Results grad_outputs{d_output, d_h_n, d_c_n};
  check_call(problem, grad_outputs, device);
  Gradients gradients{d_input, d_h0, d_c0, {}};
  if (d_input) problem.expect_sequence("the gradient of input", d_input, problem.input_size);
  if (d_h0) problem.expect_state("the gradient of h0", d_h0);
  if (d_c0) problem.expect_state("the gradient of c0", d_c0);
  require(h0 || !d_h0, "there is no h0 to differentiate");
  if (!d_weights.empty()) problem.read_parameters(d_weights, gradients.parameters);
  const auto pass = input.dtype == Dtype::kFloat64 ? backward<double> : backward<float>;
  TorchLibrary library(torch);
  const py::gil_scoped_release unlocked;
  pass(problem, reserve, grad_outputs, gradients,
       {Stream(device, stream), options_from(settings), library});
}

// `like` is any tensor of the call's dtype.
std::vector<std::string> methods(const LayerConfig& config, View like, const Settings& settings,
                                 const Device& device) {
  check_supported(like.dtype);
  return describe_methods(config, like.dtype, options_from(settings), device);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::class_<LayerConfig>(module, "LayerConfig", py::module_local())
      .def(py::init<const std::string&, const std::vector<int64_t>&, const std::vector<int64_t>&,
                    bool>());
  py::class_<Device>(module, "Device", py::module_local()).def(py::init<int>());
  module.def("forward", run_forward);
  module.def("backward", run_backward);
  module.def("record_widths", record_widths);
  module.def("methods", methods);
  module.attr("architectures") = CWT_CUDA_ARCHITECTURES;
}

}  // namespace cwt::cuda
