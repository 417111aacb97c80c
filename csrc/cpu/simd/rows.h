// Copying rows between the caller's tensors, where a band's units may be scattered and any strides
// are allowed, and the arena, where they are adjacent and padded.
#pragma once

#include <span>

#include "core/layer_config.h"
#include "cpu/share.h"
#include "cpu/simd/bfloat16.h"

namespace cwt::cpu::CWT_ISA {

struct TensorRows {
  void* data = nullptr;  // none reads as zeros
  int64_t stride = 0, unit_stride = 0;
  bool bfloat16 = false;
};

template <class T>
struct ArenaRows {
  T* data;
  int64_t stride;
};

enum class Mode { kAssign, kAdd };

// Puts value_at(row, first, count) at each vector of the `size` columns of some rows.
template <Mode kMode, class S, class Read>
CWT_INLINE void put(S* to, int64_t stride, Range rows, int64_t size, Read value_at) {
  using T = decltype(read(to));
  for_each_vector<T>(rows, size, [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
    S* at = to + row * stride + first;
    const Vector<T> value = value_at(row, first, count);
    store(at, kMode == Mode::kAdd ? load(at, count) + value : value, count);
  });
}

template <Mode kMode, class From, class To>
CWT_INLINE void copy_adjacent(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                              Range rows, int64_t size) {
  put<kMode>(to, to_stride, rows, size,
             [&](int64_t row, int64_t first, int64_t count)
                 CWT_INLINE_LAMBDA { return load(from + row * from_stride + first, count); });
}

template <Mode kMode, class T, class S>
__attribute__((noinline)) void copy_strided(const S* from, TensorRows layout, ArenaRows<T> to,
                                            Range rows, Segment segment) {
  put<kMode>(to.data + segment.offset, to.stride, rows, segment.size,
             [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
               Vector<T> value{};
               if (!from) return value;
               const S* at =
                   from + row * layout.stride + (segment.unit + first) * layout.unit_stride;
               if (layout.unit_stride == 0) return splat(read(at));
               for (int64_t lane = 0; lane < count; ++lane)
                 value[lane] = read(at + lane * layout.unit_stride);
               return value;
             });
}

template <Mode kMode, class From, class To>
__attribute__((noinline)) void copy_converting(const From* from, int64_t from_stride, To* to,
                                               int64_t to_stride, Range rows, int64_t size) {
  copy_adjacent<kMode>(from, from_stride, to, to_stride, rows, size);
}

// Inline, since a row of a narrow band takes less time than a call.
template <Mode kMode, class From, class To>
CWT_INLINE void copy_segment(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                             Range rows, int64_t size) {
  if constexpr (std::is_same_v<From, To>) {
    copy_adjacent<kMode>(from, from_stride, to, to_stride, rows, size);
  } else {
    copy_converting<kMode>(from, from_stride, to, to_stride, rows, size);
  }
}

template <Mode kMode = Mode::kAssign, class T>
CWT_INLINE void copy(TensorRows from, ArenaRows<T> to, Range rows,
                     std::span<const Segment> segments) {
  with_element<T>(from.bfloat16, [&]<class S>(S) CWT_INLINE_LAMBDA {
    const S* data = static_cast<const S*>(from.data);
    for (const Segment segment : segments) {
      if (from.unit_stride == 1) {
        copy_segment<kMode>(data + segment.unit, from.stride, to.data + segment.offset, to.stride,
                            rows, segment.size);
      } else {
        copy_strided<kMode>(data, from, to, rows, segment);
      }
    }
  });
}

// Tensors that the kernels write are contiguous.
template <Mode kMode = Mode::kAssign, class T>
CWT_INLINE void copy(ArenaRows<T> from, TensorRows to, Range rows,
                     std::span<const Segment> segments) {
  with_element<T>(to.bfloat16, [&]<class S>(S) CWT_INLINE_LAMBDA {
    for (const Segment segment : segments) {
      copy_segment<kMode>(from.data + segment.offset, from.stride,
                          static_cast<S*>(to.data) + segment.unit, to.stride, rows, segment.size);
    }
  });
}

template <class T>
void clear(ArenaRows<T> arena, Range rows) {
  std::memset(arena.data + rows.begin * arena.stride, 0, rows.size() * arena.stride * sizeof(T));
}

}  // namespace cwt::cpu::CWT_ISA
