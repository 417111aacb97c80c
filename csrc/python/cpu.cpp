// The module cwt_ext._cpu: check the arguments, release the GIL, call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"
#include "cpu/packed_weights.h"
#include "cpu/reserve.h"
#include "cpu/stack.h"
#include "cpu/threads.h"
#include "python/recycled_tensor.h"
#include "python/view_caster.h"

namespace py = pybind11;

namespace cwt::cpu {
namespace {

using Views = std::vector<View>;

// pybind11 takes None for a bare pointer only after a slow search.
void run_forward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                 const Views& weights, int64_t directions, int64_t clock, int64_t layers,
                 View output, View h_n, View c_n, View reserve,
                 std::optional<PackedWeights*> frozen, int64_t threads) {
  const py::gil_scoped_release unlocked;
  forward({config, input, batch_sizes, h0, c0, weights, layers, directions, clock},
          {output, h_n, c_n}, reserve, frozen.value_or(nullptr), threads);
}

void run_backward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                  const Views& weights, int64_t directions, int64_t clock, int64_t layers,
                  View reserve, View d_output, View d_h_n, View d_c_n, View d_input, View d_h0,
                  View d_c0, const Views& d_weights, int64_t threads) {
  const py::gil_scoped_release unlocked;
  backward({config, input, batch_sizes, h0, c0, weights, layers, directions, clock}, reserve,
           {d_output, d_h_n, d_c_n}, {d_input, d_h0, d_c0, d_weights}, threads);
}

std::vector<std::pair<int64_t, int64_t>> record_widths(const LayerConfig& config, bool has_state) {
  std::vector<std::pair<int64_t, int64_t>> widths;

  for (const Band& band : config.bands) {
    widths.emplace_back(band.period, record_width(config, band, has_state));
  }
  return widths;
}

// Callers that shrink a batch until it fits, such as Lightning's, look for torch's type and words.
void translate_out_of_memory(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::bad_alloc&) {
    py::set_error(PyExc_RuntimeError,
                  "DefaultCPUAllocator: can't allocate memory for a recurrent layer");
  }
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::register_local_exception_translator(translate_out_of_memory);
  py::class_<LayerConfig>(module, "LayerConfig", py::module_local())
      .def(py::init<const std::string&, const std::vector<int64_t>&, const std::vector<int64_t>&,
                    bool>());
  py::class_<PackedWeights>(module, "PackedWeights", py::module_local())
      .def(py::init<const std::string&>());
  module.def("forward", run_forward);
  module.def("backward", run_backward);
  module.def("record_widths", record_widths, "(period, elements saved per firing) for each band");
  module.def("recycled_tensor", recycled_tensor);
  module.def("borrow_threads_of", borrow_threads_of);
  module.def("instruction_set", instruction_set);
  module.def("products", products);
  module.def("threads_granted",
             [](int64_t pool) { return run_together(pool, pool, [](int64_t) {}); });
  module.def("instruction_sets", instruction_sets);
  module.def("limit_instruction_set", limit_instruction_set);
}

}  // namespace cwt::cpu
