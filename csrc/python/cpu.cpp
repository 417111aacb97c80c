// The module cwt_ext._cpu: check the arguments, release the GIL, call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"
#include "cpu/packed_weights.h"
#include "cpu/reserve.h"
#include "cpu/stack.h"
#include "cpu/threads.h"
#include "python/new_tensor.h"
#include "python/view_caster.h"

namespace py = pybind11;

namespace cwt::cpu {
namespace {

using Views = std::vector<View>;

// pybind11 takes None for a bare pointer only after a slow search.
void run_forward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                 const Views& weights, int64_t directions, int64_t clock, int64_t layers,
                 bool lowered, View output, View h_n, View c_n, View reserve,
                 std::optional<PackedWeights*> frozen, int64_t threads) {
  const py::gil_scoped_release unlocked;
  forward({config, input, batch_sizes, h0, c0, weights, layers, directions, clock, lowered},
          {output, h_n, c_n}, reserve, frozen.value_or(nullptr), threads);
}

void run_backward(const LayerConfig& config, View input, View batch_sizes, View h0, View c0,
                  const Views& weights, int64_t directions, int64_t clock, int64_t layers,
                  bool lowered, View reserve, View d_output, View d_h_n, View d_c_n, View d_input,
                  View d_h0, View d_c0, const Views& d_weights, int64_t threads) {
  const py::gil_scoped_release unlocked;
  backward({config, input, batch_sizes, h0, c0, weights, layers, directions, clock, lowered},
           reserve, {d_output, d_h_n, d_c_n}, {d_input, d_h0, d_c0, d_weights}, threads);
}

// A frozen stack's whole call on a batch of equal lengths, since a streaming step would spend
// longer on its layout and its results in Python than on its arithmetic.
py::tuple infer(const LayerConfig& config, const Views& weights, int64_t directions, int64_t layers,
                PackedWeights& frozen, View input, View h0, View c0, int64_t clock,
                bool batch_first, int64_t threads) {
  require(input.rank == 3, "input must have 3 dimensions, not ", input.rank);
  require(input.dtype == Dtype::kFloat32 && input.device == kHost,
          "input must be float32, on the CPU");
  require((directions == 1 || directions == 2) && layers >= 1 && layers <= std::ssize(weights),
          "each layer needs its weights, in 1 or 2 directions");
  if (batch_first) {
    std::swap(input.shape[0], input.shape[1]);
    std::swap(input.strides[0], input.strides[1]);
  }
  const int64_t sequence[] = {input.shape[0], input.shape[1], directions * config.hidden_size};
  const int64_t state[] = {layers * directions, input.shape[1], config.hidden_size};
  NewTensor output(sequence, 32), h_n(state, 32);
  std::optional<NewTensor> c_n;
  if (config.cell == Cell::kLstm) c_n.emplace(state, 32);
  run_forward(config, input, {}, h0, c0, weights, directions, clock, layers, false, output.view(),
              h_n.view(), c_n ? c_n->view() : View{}, {}, &frozen, threads);
  if (batch_first) output.swap_first_axes();
  return py::make_tuple(output.release(), h_n.release(), c_n ? c_n->release() : py::none());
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
  module.def("infer", infer);
  module.def("record_widths", record_widths, "(period, elements saved per firing) for each band");
  module.def("new_tensor", [](const std::vector<int64_t>& shape, uint8_t bits) {
    return NewTensor(shape, bits).release();
  });
  module.attr("RECYCLED_SIZE") = kRecycledSize;
  module.def("borrow_threads_of", borrow_threads_of);
  module.def("instruction_set", instruction_set);
  module.def("products", products);
  module.def("threads_granted",
             [](int64_t pool) { return run_together(pool, pool, [](int64_t) {}); });
  module.def("instruction_sets", instruction_sets);
  module.def("limit_instruction_set", limit_instruction_set);
}

}  // namespace cwt::cpu
