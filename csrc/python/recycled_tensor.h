// A Buffer as a DLPack capsule, for torch.from_dlpack. It is recycled when torch frees the tensor.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "cpu/buffer.h"
#include "python/view_caster.h"

namespace cwt::cpu {

// Begins like DLPack's DLManagedTensor.
struct RecycledTensor {
  DlTensor tensor = {};
  void* context = nullptr;
  void (*deleter)(RecycledTensor*) = [](RecycledTensor* self) { delete self; };
  int64_t shape[View::kMaxRank] = {}, strides[View::kMaxRank] = {};
  Buffer buffer;

  explicit RecycledTensor(int64_t bytes) : buffer(bytes, Buffer::Use::kKept) {
    buffer.forbid(bytes, buffer.bytes());
  }
};

// Of bfloat16, float32 or float64.
inline pybind11::capsule recycled_tensor(const std::vector<int64_t>& shape, uint8_t bits) {
  const int32_t rank = shape.size();
  require(shape.size() <= View::kMaxRank, "too many dimensions");
  require(bits == 16 || bits == 32 || bits == 64, "an element has 16, 32 or 64 bits");
  int64_t bytes = bits / 8;
  for (const int64_t size : shape) {
    require(size >= 1 && size < kMaxTime / bytes, "a tensor is empty or too large");
    bytes *= size;
  }
  auto owner = std::make_unique<RecycledTensor>(bytes);
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    owner->shape[axis] = shape[axis];
    owner->strides[axis] = stride;
  }
  owner->tensor = {owner->buffer.as<void>(),
                   DlTensor::kCpu,
                   0,
                   rank,
                   bits == 16 ? DlTensor::kBfloat : DlTensor::kFloat,
                   bits,
                   1,
                   owner->shape,
                   owner->strides,
                   0};
  // A consumer renames the capsule when it takes over.
  return pybind11::capsule(owner.release(), "dltensor", [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, "dltensor")) return;
    delete static_cast<RecycledTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  });
}

}  // namespace cwt::cpu
