// Copying rows between the caller's tensors, where a band's units may be scattered and any strides
// are allowed, and the arena, where they are adjacent and padded.
#pragma once

#include <span>

#include "core/layer_config.h"
#include "cpu/share.h"
#include "cpu/simd/vector.h"

namespace cwt::cpu::CWT_ISA {

template <class T>
struct TensorRows {
  T* data = nullptr;  // none reads as zeros
  int64_t stride = 0, unit_stride = 0;
};

template <class T>
struct ArenaRows {
  T* data;
  int64_t stride;
};

enum class Mode { kAssign, kAdd };

// Puts read(row, first, count) at each vector of the `size` columns of some rows.
template <Mode kMode, class T, class Read>
CWT_INLINE void put(T* to, int64_t stride, Range rows, int64_t size, Read read) {
  for_each_vector<T>(rows, size, [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
    T* at = to + row * stride + first;
    const Vector<T> value = read(row, first, count);
    store(at, kMode == Mode::kAdd ? load(at, count) + value : value, count);
  });
}

template <Mode kMode, class T>
__attribute__((noinline)) void copy_strided(TensorRows<T> from, ArenaRows<T> to, Range rows,
                                            Segment segment) {
  put<kMode>(to.data + segment.offset, to.stride, rows, segment.size,
             [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
               if (!from.data) return Vector<T>{};
               const T* at =
                   from.data + row * from.stride + (segment.unit + first) * from.unit_stride;
               return from.unit_stride == 0 ? splat(*at) : gather(at, from.unit_stride, count);
             });
}

template <Mode kMode, class T>
CWT_INLINE void copy_adjacent(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                              Range rows, int64_t size) {
  put<kMode>(to, to_stride, rows, size,
             [&](int64_t row, int64_t first, int64_t count)
                 CWT_INLINE_LAMBDA { return load(from + row * from_stride + first, count); });
}

template <Mode kMode = Mode::kAssign, class T>
CWT_INLINE void copy(TensorRows<T> from, ArenaRows<T> to, Range rows,
                     std::span<const Segment> segments) {
  for (const Segment segment : segments) {
    if (from.unit_stride == 1) {
      copy_adjacent<kMode>(from.data + segment.unit, from.stride, to.data + segment.offset,
                           to.stride, rows, segment.size);
    } else {
      copy_strided<kMode>(from, to, rows, segment);
    }
  }
}

// Tensors that the kernels write are contiguous.
template <Mode kMode = Mode::kAssign, class T>
CWT_INLINE void copy(ArenaRows<T> from, TensorRows<T> to, Range rows,
                     std::span<const Segment> segments) {
  for (const Segment segment : segments) {
    copy_adjacent<kMode>(from.data + segment.offset, from.stride, to.data + segment.unit, to.stride,
                         rows, segment.size);
  }
}

template <class T>
void clear(ArenaRows<T> arena, Range rows) {
  std::memset(arena.data + rows.begin * arena.stride, 0, rows.size() * arena.stride * sizeof(T));
}

}  // namespace cwt::cpu::CWT_ISA
