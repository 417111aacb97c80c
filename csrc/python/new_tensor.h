// Tensors on memory of our own, handed to torch through DLPack. A large one is a Buffer, which is
// recycled when torch frees it, and a small one is made in a third of torch's time.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <span>

#include "core/layer_config.h"
#include "cpu/buffer.h"
#include "cpu/share.h"
#include "python/view_caster.h"

namespace cwt::cpu {

// From this many elements, malloc tends to return freed memory to the system.
constexpr int64_t kRecycledSize = 1 << 16;

// Contiguous, not initialised, and of bfloat16, float32 or float64.
class NewTensor {
 public:
  NewTensor(std::span<const int64_t> shape, uint8_t bits) {
    const int32_t rank = shape.size();
    require(shape.size() <= View::kMaxRank, "too many dimensions");
    require(bits == 16 || bits == 32 || bits == 64, "an element has 16, 32 or 64 bits");
    int64_t size = 1;
    for (int axis = rank - 1; axis >= 0; size *= shape[axis--]) {
      require(shape[axis] >= 1 && shape[axis] < kMaxTime / 8 / size,
              "a tensor is empty or too large");
      owner_->shape[axis] = shape[axis];
      owner_->strides[axis] = size;
    }
    const uint8_t code = bits == 16 ? DlTensor::kBfloat : DlTensor::kFloat;
    void* const data = allocate(size * (bits / 8), size >= kRecycledSize);
    owner_->tensor = {data,          DlTensor::kCpu,  0, rank, code, bits, 1,
                      owner_->shape, owner_->strides, 0};
  }

  View view() const { return owner_->tensor.view(); }

  void swap_first_axes() {
    std::swap(owner_->shape[0], owner_->shape[1]);
    std::swap(owner_->strides[0], owner_->strides[1]);
  }

  pybind11::object release() {
    const DlExchange* exchange = TorchTensors::get().exchange;
    PyObject* tensor;
    if (exchange->adopt(owner_.release(), &tensor) != 0) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(tensor);
  }

 private:
  // Begins like DLPack's DLManagedTensorVersioned.
  struct Owner {
    uint32_t major_version = 1, minor_version = 0;
    void* context = nullptr;
    void (*deleter)(Owner*) = [](Owner* self) { delete self; };
    uint64_t flags = 0;
    DlTensor tensor = {};
    int64_t shape[View::kMaxRank] = {}, strides[View::kMaxRank] = {};
    std::optional<Buffer> large;
    std::unique_ptr<char[]> small;
  };

  std::unique_ptr<Owner> owner_ = std::make_unique<Owner>();

  void* allocate(int64_t bytes, bool recycled) {
    if (recycled) {
      const Buffer& buffer = owner_->large.emplace(bytes, Buffer::Use::kKept);
      buffer.forbid(bytes, buffer.bytes());
      return buffer.as<void>();
    }
    owner_->small.reset(new char[bytes + kCacheLine]);
    return owner_->small.get() + -reinterpret_cast<uintptr_t>(owner_->small.get()) % kCacheLine;
  }
};

}  // namespace cwt::cpu
