// A borrowed tensor: all that the native code knows of one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/require.h"

namespace cwt {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64, kInt64 };

constexpr int kHost = -1;  // otherwise a device is a CUDA ordinal

struct View {
  static constexpr int kMaxRank = 3;

  bool given = false;  // false for None
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int device = kHost;
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements

  explicit operator bool() const { return given; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  int64_t element_bytes() const {
    return dtype == Dtype::kFloat32                                ? 4
           : dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16 ? 2
                                                                   : 8;
  }

  char* at(int64_t offset) const { return as<char>() + offset * element_bytes(); }

  bool contiguous() const {
    int64_t expected = 1;
    bool dense = true;
    for (int axis = rank - 1; axis >= 0; --axis) {
      dense = dense && (shape[axis] == 1 || strides[axis] == expected);
      expected *= shape[axis];
    }
    return dense || expected == 0;
  }

  // Refuses anything but this dtype, device and shape.
  void expect(const char* name, Dtype wanted_dtype, int wanted_device,
              std::initializer_list<int64_t> wanted_shape) const {
    require(given, name, " is missing");
    require(dtype == wanted_dtype, name, " has the wrong dtype");
    require(device == wanted_device, name, " is on the wrong device");
    const int wanted_rank = static_cast<int>(wanted_shape.size());
    require(rank == wanted_rank, name, " must have ", wanted_rank, " dimensions, not ", rank);
    int axis = 0;
    for (const int64_t size : wanted_shape) {
      require(shape[axis] == size, "dimension ", axis, " of ", name, " must have size ", size,
              ", not ", shape[axis]);
      ++axis;
    }
  }

  void expect_contiguous(const char* name, Dtype wanted_dtype, int wanted_device,
                         std::initializer_list<int64_t> wanted_shape) const {
    expect(name, wanted_dtype, wanted_device, wanted_shape);
    require(contiguous(), name, " must be contiguous");
  }
};

}  // namespace cwt
