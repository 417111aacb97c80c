// The matrix products that are not inside a time loop. Large ones go to cuBLAS. Small ones, for
// which that call would cost more than the arithmetic, share a launch of our own.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/layout.cuh"
#include "cuda/passes.h"

namespace cwt::cuda {

// The factors are in the call's dtype, and `out` is row-major in T. With several parts, the inner
// dimension is divided among them, and their results follow one another for the reader to add up.
// That fills the GPU without atomics.
struct Product {
  Matrix left, right, out;
  int band;
  int parts = 1;
};

// A block computes 64 × 64 outputs, 4 × 4 in each thread, taking 16 of the inner dimension at a
// time.
constexpr int kSide = 64, kDepth = 16;
constexpr int kPitch = kSide + 4;  // spreads a transposing store over the banks
constexpr int kTileSize = kDepth * kPitch;

inline int64_t tiles_for(int64_t rows, int64_t columns) {
  return ceil_div(rows, kSide) * ceil_div(columns, kSide);
}

inline int parts_for(int64_t rows, int64_t columns, int64_t inner) {
  constexpr int64_t kBlocksWanted = 256, kMaxParts = 64;
  const int64_t parts = smaller(kBlocksWanted / tiles_for(rows, columns), inner / (4 * kDepth));
  return static_cast<int>(std::clamp<int64_t>(parts, 1, kMaxParts));
}

struct ProductGroup {
  static constexpr int kCapacity = 8;
  Product products[kCapacity];
  unsigned first_blocks[kCapacity + 1];
};

// Carries successive tiles of one factor from global to shared memory, four numbers a thread.
// Threads run along whichever dimension is contiguous; `deep` says that it is the inner one.
template <class T>
class TileReader {
 public:
  CWT_DEVICE TileReader(const Array<T>& array, int64_t stride, bool deep, int64_t first_side,
                        int64_t sides, int64_t first_depth)
      : array_(array),
        deep_(deep),
        side_(deep ? threadIdx.x / kDepth : threadIdx.x % kSide),
        depth_(deep ? threadIdx.x % kDepth : threadIdx.x / kSide),
        sides_(static_cast<int>(smaller(sides - first_side, kSide))),
        next_(deep ? (first_side + side_) * stride + first_depth + depth_
                   : (first_depth + depth_) * stride + first_side + side_),
        hop_((side_hop() + depth_hop()) * stride),
        advance_(deep ? kDepth : kDepth * stride) {}

  CWT_DEVICE void fetch(int64_t depths) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool inside = side_ + i * side_hop() < sides_ && depth_ + i * depth_hop() < depths;
      values_[i] = inside ? array_.raw(next_ + i * hop_) : 0;
    }
    next_ += advance_;
  }

  CWT_DEVICE void deliver(T* tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tile[(depth_ + i * depth_hop()) * kPitch + side_ + i * side_hop()] = array_.value(values_[i]);
    }
  }

 private:
  const Array<T> array_;
  const bool deep_;
  const int side_, depth_, sides_;
  int64_t next_;
  const int64_t hop_, advance_;
  typename Array<T>::Raw values_[4];

  CWT_DEVICE int side_hop() const { return deep_ ? kSide / 4 : 0; }
  CWT_DEVICE int depth_hop() const { return deep_ ? 0 : kDepth / 4; }
};

template <class T>
CWT_DEVICE void store_quad(T* target, const Quad<T>& values, int64_t room) {
  if (room >= 4 && reinterpret_cast<uintptr_t>(target) % alignof(Quad<T>) == 0) {
    *reinterpret_cast<Quad<T>*>(target) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < room) target[i] = values.at[i];
  }
}

// An epilogue is told of each row of up to four outputs, by the thread that has just stored them.
struct NoEpilogue {
  template <class T>
  CWT_DEVICE void operator()(const Layout<T>&, int /*band*/, int /*row*/, int /*column*/) const {}
};

template <class T, class Epilogue>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == sizeof(float) ? 2 : 1)
    product_kernel(const __grid_constant__ Layout<T> layout,
                   const __grid_constant__ ProductGroup group,
                   const __grid_constant__ Epilogue epilogue) {
  int member = 0;
  while (blockIdx.x >= group.first_blocks[member + 1]) ++member;
  const auto& [left, right, out, band, parts] = group.products[member];

  const unsigned block = blockIdx.x - group.first_blocks[member];
  const auto across = static_cast<unsigned>(ceil_div(out.columns, kSide));
  const auto down = static_cast<unsigned>(ceil_div(int64_t{out.rows}, kSide));
  const int64_t column = int64_t{block % across} * kSide;
  const int64_t row = int64_t{block / across % down} * kSide;
  const int64_t part = block / across / down, inner = left.columns;
  const int64_t share = round_up(ceil_div(inner, parts), kDepth), start = part * share;
  int64_t depths = smaller(share, inner - start);

  TileReader<T> lefts({left.data, layout.dtype}, left.stride, !left.by_column, row, out.rows,
                      start);
  TileReader<T> rights({right.data, layout.dtype}, right.stride, right.by_column, column,
                       out.columns, start);
  const int own_row = threadIdx.x / (kSide / 4) * 4, own_column = threadIdx.x % (kSide / 4) * 4;
  Quad<T> sums[4] = {};
  lefts.fetch(depths);
  rights.fetch(depths);
  // Two pairs of tiles take turns, so one barrier a round is enough.
  for (int turn = 0; depths > 0; turn ^= 1) {
    T* left_tile = static_cast<T*>(shared_memory()) + turn * 2 * kTileSize;
    T* right_tile = left_tile + kTileSize;
    lefts.deliver(left_tile);
    rights.deliver(right_tile);
    __syncthreads();
    depths -= kDepth;
    lefts.fetch(depths);
    rights.fetch(depths);
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      const auto a = *reinterpret_cast<const Quad<T>*>(left_tile + depth * kPitch + own_row);
      const auto b = *reinterpret_cast<const Quad<T>*>(right_tile + depth * kPitch + own_column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i].add(b, a.at[i]);
    }
  }

  const int64_t first_row = row + own_row, first_column = column + own_column;
  if (first_column >= out.columns) return;
  T* target = static_cast<T*>(out.data) + (part * out.rows + first_row) * out.stride + first_column;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first_row + i < out.rows) {
      store_quad(target + int64_t{i} * out.stride, sums[i], out.columns - first_column);
    }
  }
#pragma unroll 1
  for (int i = 0; i < 4 && first_row + i < out.rows; ++i) {
    epilogue(layout, band, static_cast<int>(first_row + i), static_cast<int>(first_column));
  }
}

// Collects independent products. `finish` launches those that cuBLAS has not taken.
template <class T, class Epilogue = NoEpilogue>
class Products {
 public:
  Products(const Layout<T>& layout, const Context& context, const Epilogue& epilogue = {})
      : layout_(layout), context_(context), epilogue_(epilogue) {}

  // What cuBLAS multiplies gets no epilogue.
  void add(const Product& product, bool cublas) {
    const auto& [left, right, out, band, parts] = product;
    if (out.rows == 0 || out.columns == 0 || parts == 0) return;
    if (cublas) {
      context_.library.cublas().multiply<T>(left, right, out, layout_.dtype, context_.options.tf32);
      return;
    }
    group_.products[members_] = product;
    group_.first_blocks[members_ + 1] =
        group_.first_blocks[members_] +
        static_cast<unsigned>(tiles_for(out.rows, out.columns) * parts);
    if (++members_ == ProductGroup::kCapacity) finish();
  }

  void finish() {
    if (members_ == 0) return;
    const Launch shape{dim3(group_.first_blocks[members_]), kMaxThreads, 4 * kTileSize * sizeof(T)};
    context_.stream.launch(product_kernel<T, Epilogue>, shape, layout_, group_, epilogue_);
    members_ = 0;
  }

 private:
  const Layout<T>& layout_;
  const Context& context_;
  const Epilogue epilogue_;
  ProductGroup group_ = {};
  int members_ = 0;
};

}  // namespace cwt::cuda
