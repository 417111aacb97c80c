// Lets a bound function take a View, from a torch.Tensor or None. It reads the tensor through
// DLPack, a stable C interface, so no torch header is needed and Python cannot forge a pointer.
#pragma once

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/pybind11.h>

#include "core/view.h"

namespace cwt {

// DLPack's DLTensor.
struct DlTensor {
  enum Device : int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };
  enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };

  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  Dtype dtype() const {
    if (code == kFloat && bits == 32) return Dtype::kFloat32;
    if (code == kFloat && bits == 64) return Dtype::kFloat64;
    if (code == kFloat && bits == 16) return Dtype::kFloat16;
    if (code == kBfloat && bits == 16) return Dtype::kBfloat16;
    require(code == kInt && bits == 64, "a tensor has an unsupported dtype");
    return Dtype::kInt64;
  }

  View view() const {
    require(rank <= View::kMaxRank, "a tensor has ", rank, " dimensions, which is too many");
    require(device_type == kCpu || device_type == kCuda || device_type == kPinned,
            "a tensor is on an unsupported device");
    View view{true, data ? static_cast<char*>(data) + byte_offset : nullptr, dtype(),
              device_type == kCuda ? device_id : kHost, rank};
    int64_t elements = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = strides ? strides[axis] : elements;
      require(!__builtin_mul_overflow(elements, shape[axis], &elements), "a tensor is too large");
    }
    require(data || elements == 0, "a tensor has no storage");
    return view;
  }
};

// DLPack's DLPackExchangeAPI, as far as the functions that are used.
struct DlExchange {
  uint32_t major_version, minor_version;
  const DlExchange* older;
  void* unused[2];
  int (*adopt)(void* managed_tensor, PyObject** out);
  int (*describe)(PyObject* tensor, DlTensor* out);
};

struct TorchTensors {
  PyTypeObject* type;
  const DlExchange* exchange;

  // Not on import, so that a module can say how it was built without loading torch.
  static const TorchTensors& get() {
    static pybind11::gil_safe_call_once_and_store<TorchTensors> storage;
    return storage.call_once_and_store_result(find).get_stored();
  }

  static TorchTensors find() {
    pybind11::object type = pybind11::module_::import("torch").attr("Tensor");
    const pybind11::capsule capsule = type.attr("__dlpack_c_exchange_api__");
    const DlExchange* exchange = capsule.get_pointer<DlExchange>();
    while (exchange && exchange->major_version != 1) exchange = exchange->older;
    require(exchange && exchange->describe, "this torch does not offer version 1 of DLPack");
    return {reinterpret_cast<PyTypeObject*>(type.release().ptr()), exchange};
  }
};

}  // namespace cwt

template <>
struct pybind11::detail::type_caster<cwt::View> {
  PYBIND11_TYPE_CASTER(cwt::View, const_name("Tensor | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const cwt::TorchTensors& torch = cwt::TorchTensors::get();
    if (!PyObject_TypeCheck(source.ptr(), torch.type)) return false;
    cwt::DlTensor tensor;
    if (torch.exchange->describe(source.ptr(), &tensor) != 0) throw error_already_set();
    value = tensor.view();
    return true;
  }
};
