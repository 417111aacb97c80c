// The gradient of a product's weights: a sum over its links, on the same register tile.
#pragma once

#include <array>

#include "cpu/simd/product.h"

namespace cwt::cpu::CWT_ISA {

// A tile's rows are rows of the weights here, which are many, so panels are always wide.
constexpr int kOuterVectors = kWidePanelVectors<Exact<float>>;

// The links that are taken at once, so that a panel of their sums stays in L1.
constexpr int64_t kOuterRows = (20 << 10) / (kOuterVectors * kVectorBytes);

// A tile takes a few values from each link. In a large product every link lies in other pages, so
// the values are first gathered, into a strip for each tile and another for the panel.
constexpr int64_t kLeastGatheredDepth = 192, kFewestGatheredPanels = 16;
constexpr int64_t kStripWidth = 8;

template <class T>
constexpr int64_t kPanelWidth = kOuterVectors * kLanes<T>;

template <class T>
constexpr int64_t room_to_gather(int64_t depth, int64_t links) {
  const int64_t tiles = ceil_div(depth, kTileRows<Exact<T>, kOuterVectors>);
  return depth < kLeastGatheredDepth
             ? 0
             : kOuterRows * kPanelWidth<T> + round_up(tiles * links * kStripWidth, kCacheLine);
}

template <int64_t kStride>
constexpr auto kMultiples = [] {
  std::array<int64_t, kOuterRows> multiples;
  for (int64_t k = 0; k < kOuterRows; ++k) multiples[k] = k * kStride;
  return multiples;
}();

template <class T>
CWT_INLINE void gather_strip(const T* sources, const Links& links, T* strip) {
  for (int64_t k = 0; k < links.count; ++k) {
    std::memcpy(strip + k * kStripWidth, sources + links.source[k], kStripWidth * sizeof(T));
  }
}

template <class T>
void gather_panel(const T* d_sums, const Links& links, int64_t vectors, T* strip) {
  for (int64_t k = 0; k < links.count; ++k) {
    const T* row = d_sums + links.sum[k];
    CWT_UNROLL for (int v = 0; v < kOuterVectors; ++v) {
      if (v < vectors) store(strip + k * kPanelWidth<T> + v * kLanes<T>, load(row + v * kLanes<T>));
    }
    const Lines next = Lines::of(row + vectors * kLanes<T>, kPanelWidth<T>);
    CWT_UNROLL for (int line = 0; line < next.count; ++line) next.prefetch(line);
  }
}

template <class T, class F, int kRows, int kVectors>
__attribute__((noinline)) void outer_tile(const T* sources, const T* d_sums, const Links& links,
                                          T* d_panel, Lines ahead) {
  prefetch<kRows * kVectors>(d_panel);
  sum_tile<T, F, kRows, kVectors>(
      links.count, ahead, [](auto&) {},
      [&](int row, int64_t k)
          CWT_INLINE_LAMBDA { return load_repeated<1>(sources + links.source[k] + row); },
      [&](int64_t k, int v)
          CWT_INLINE_LAMBDA { return load(d_sums + links.sum[k] + v * kLanes<T>); },
      [&](int row, const auto* products) CWT_INLINE_LAMBDA {
        CWT_UNROLL for (int v = 0; v < kVectors; ++v) {
          T* total = d_panel + (row * kVectors + v) * kLanes<T>;
          store(total, load(total) + products[v]);
        }
      });
}

// Adds the gradient of `multiply`'s weights to `d_weights`, which is packed in wide panels.
template <class F, class T>
void add_outer_products(const T* arena, const T* d_arena, const Links& links, T* d_weights,
                        int64_t depth, Range columns, T* room, Lookahead& lookahead) {
  const Panels<T, F> panels(columns, true);
  const bool gathers = depth >= kLeastGatheredDepth && panels.count >= kFewestGatheredPanels;
  for (int64_t index = 0; index < panels.count; ++index) {
    const auto panel = panels[index];
    const bool new_tiles = index == 0 || panel.vectors != panels[index - 1].vectors;
    T* d_panel = d_weights + panel.column * depth;
    for (int64_t k = 0, count; k < links.count; k += count) {
      count = next_piece<kOuterRows>(links.count - k);
      const Links some = links.part({k, k + count});
      const Links gathered{kMultiples<kStripWidth>.data(), nullptr,
                           kMultiples<kPanelWidth<T>>.data(), count};
      if (gathers) gather_panel(d_arena + panel.column, some, panel.vectors, room);
      int64_t strip = kOuterRows * kPanelWidth<T> + k * kStripWidth;
      for_each_height<F>(depth, panel.vectors,
                         [&](auto height, auto vectors, Range rows) CWT_INLINE_LAMBDA {
                           for (int64_t first = rows.begin; first < rows.end; first += height) {
                             if (gathers && new_tiles)
                               gather_strip(arena + first, some, room + strip);
                             outer_tile<T, F, height, vectors>(
                                 gathers ? room + strip : arena + first,
                                 gathers ? room : d_arena + panel.column, gathers ? gathered : some,
                                 d_panel + first * panel.width(), lookahead.take(count));
                             strip += links.count * kStripWidth;
                           }
                         });
    }
  }
}

}  // namespace cwt::cpu::CWT_ISA
