// The matrix product, on a register tile. Rows are given by lists of offsets, so a tile can
// take its rows from several steps, and dormant rows are never visited.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/share.h"
#include "cpu/simd/formats.h"
#include "cpu/wiring.h"

namespace cwt::cpu::CWT_ISA {

// A tile's sums take three quarters of the registers: 6 rows × 4 vectors, or 6 × 2.
constexpr int kPanelVectors = kRegisters / 8;
// AVX2's floats need no register for a product, so 4 × 3 fits too, for rows that come in fours.
template <class F, int kFold = 1>
constexpr int kWidePanelVectors =
    kPanelVectors + (kVectorBytes == 32 && F::kGroup == 1 && kFold == 1);
// Past 8 rows their addresses no longer fit in registers. Crossing takes twice the operands.
template <class F, int kVectors>
constexpr int kTileRows = std::min(8, (kRegisters * 3 / 4 - 4 * kCrossed<F>) / kVectors);
// A lower tile only waits for its weights, so it takes them as they are.
template <class F, int kRows>
constexpr bool kCrosses = kCrossed<F> && kRows > 2;
// Two FMA units with a latency of four need this many independent sums.
constexpr int kSumsInFlight = 8;
// Weights larger than this are unlikely to be in L2 when their turn comes.
constexpr int64_t kCachedBytes = 384 << 10;

// A product that leads back to a narrow source would be mostly padding. So its weights are folded:
// a vector holds four columns, each with this many consecutive rows.
template <class T>
constexpr int kNarrowFold = std::max<int>(1, kLanes<T> / 4);

// Calls use(fold), as a constant. Unfolding the sums would cost more than it saves if the source is
// wide, or fills its panels as it is.
template <class T, class Use>
CWT_INLINE void with_fold(int64_t source_width, Use use) {
  const bool fills =
      round_up(source_width, kLanes<T> / kNarrowFold<T>) % (kPanelVectors * kLanes<T>) == 0;
  if (source_width < 8 * kLanes<T> && !fills)
    return use(std::integral_constant<int, kNarrowFold<T>>());
  use(std::integral_constant<int, 1>());
}

// Packed weights are panels of a few vectors of columns, each stored row after row. The panel that
// starts at column c of a matrix with `depth` rows, in whole folds, starts at element c × depth.
template <class T, class F, int kFold = 1>
class Panels {
  static constexpr int64_t kColumns = kLanes<T> / kFold;  // of a vector

 public:
  struct Panel {
    int64_t column, vectors;

    int64_t width() const { return vectors * kColumns; }
  };

  const int64_t count;

  // Panels are about equally wide, but folded ones must start on a whole vector of sums.
  Panels(Range columns, bool wide)
      : count(wide ? ceil_div(columns.size(), kWidePanelVectors<F, kFold> * kColumns)
                   : ceil_div(columns.size(), kPanelVectors * kColumns)),
        first_(columns.begin),
        total_(ceil_div(columns.size(), kColumns)) {
    const uint32_t vectors = total_, parts = std::max<int64_t>(count, 1);
    vectors_ = kFold > 1 ? kPanelVectors : vectors / parts;
    wider_ = kFold > 1 ? 0 : vectors % parts;
  }

  Panel operator[](int64_t index) const {
    const int64_t before = index * vectors_ + std::min(index, wider_);
    return {first_ + before * kColumns, std::min(vectors_ + (index < wider_), total_ - before)};
  }

 private:
  int64_t first_, total_, vectors_, wider_;
};

// Calls use(constant) with the compile-time constant, from 1 to kMost, that equals `value`.
template <int kMost, class Use>
CWT_INLINE void with_constant(int64_t value, Use use) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, use);
  }
  use(std::integral_constant<int, kMost>());
}

// Covers `rows` rows with tiles of at most two heights, evenly, since a very low tile would run far
// below peak. Calls run(height, vectors, range of rows) for each height, the first two as
// constants.
template <class F, int kFold = 1, class Run>
CWT_INLINE void for_each_height(int64_t rows, int64_t vectors, Run run) {
  with_constant<kWidePanelVectors<F, kFold>>(vectors, [&](auto width) CWT_INLINE_LAMBDA {
    constexpr int kMost = kTileRows<F, decltype(width)::value>;
    const uint32_t tiles = ceil_div(rows, kMost);
    int64_t height = tiles <= 1 ? rows : (uint32_t(rows) + tiles - 1) / tiles;
    Range part{0, (rows - (height - 1) * tiles) * height};
    // Where a multiply-add takes five cycles, 4 × 2 sums are too few, and too many to have copies.
    constexpr bool kFloats = std::is_floating_point_v<Element<typename F::Sum>>;
    if (kFloats && kRegisters == 16 && kMost == 6 && (rows == 8 || rows == 9 || rows == 13)) {
      part.end = rows - 3;
      height = part.end / (tiles - 1);
    }
    for (; part.begin < rows; height = std::min(height - 1, part.size())) {
      with_constant<kMost>(height,
                           [&](auto constant) CWT_INLINE_LAMBDA { run(constant, width, part); });
      part = {part.end, rows};
    }
  });
}

template <int kVectors>
CWT_INLINE void prefetch(const void* first) {
  asm("" : "+r"(first));  // or GCC would spill every line's address, to reuse it when storing
  CWT_UNROLL for (int byte = 0; byte < kVectors * kVectorBytes; byte += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(first) + byte);
  }
}

// Adds left(row, k) × right(k, v) to a tile's sums.
template <class T, class F, int kRows, int kVectors, class Left, class Right>
CWT_INLINE void add_to_tile(typename F::Sum (&sums)[kRows][kVectors], int64_t k, Left left,
                            Right right) {
  Vector<T> columns[kVectors];
  CWT_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = right(k, v);
  CWT_UNROLL for (int row = 0; row < kRows; ++row) {
    const Vector<T> factor = left(row, k);
    CWT_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = F::add_products(sums[row][v], factor, columns[v]);
    }
  }
}

// finish(row, the sums over k of left(row, k) × right(k, v)). They begin as zeros,
// which start(sums) may replace.
template <class T, class F, int kRows, int kVectors, class Start, class Left, class Right,
          class Finish>
CWT_INLINE void sum_tile(int64_t depth, Lines ahead, Start start, Left left, Right right,
                         Finish finish) {
  // A small tile deals k out among copies of its sums, to keep enough in flight.
  constexpr int kCopies = std::min<int>(4, ceil_div(kSumsInFlight, kRows * kVectors));
  typename F::Sum sums[kCopies][kRows][kVectors] = {};
  start(sums[0]);
  const auto add = [&](int copy, int64_t k)
                       CWT_INLINE_LAMBDA { add_to_tile<T, F>(sums[copy], k, left, right); };
  int64_t k = 0;
  for (; kCopies == 1 && k < ahead.count; ++k) {
    ahead.prefetch(k);
    add(0, k);
  }
  for (; k + kCopies <= depth; k += kCopies) {
    CWT_UNROLL for (int copy = 0; copy < kCopies; ++copy) add(copy, k + copy);
  }
  if constexpr (kCopies > 1) {
    for (; k < depth; ++k) add(0, k);
  }
  CWT_UNROLL for (int row = 0; row < kRows; ++row) {
    CWT_UNROLL for (int v = 0; v < kVectors; ++v) {
      CWT_UNROLL for (int copy = 1; copy < kCopies; ++copy) sums[0][row][v] += sums[copy][row][v];
    }
    finish(row, sums[0][row]);
  }
}

// The same a block at a time, each starting from its offset in the footer.
template <class T, class F, int kRows, int kVectors, class Start, class Left, class Right,
          class Finish>
  requires kBlocked<F>
CWT_INLINE void sum_tile(int64_t depth, Lines ahead, Start, Left left, Right right, Finish finish) {
  // A large tile needs all the registers for its block.
  std::conditional_t<(kRows > 2), volatile Words, Words> totals[kRows * kVectors];
  CWT_UNROLL for (int i = 0; i < kRows * kVectors; ++i) totals[i] = Words{};
  for (int64_t first = 0; first < depth; first += F::kBlock) {
    const int64_t offsets = depth + kOffsetRows + first / F::kBlock;
    typename F::Sum sums[kRows][kVectors];
    CWT_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = typename F::Sum(right(offsets, i % kVectors));
    }
    const auto add = [&](int64_t k) CWT_INLINE_LAMBDA {
      add_to_tile<T, F>(sums, k, left, right);
      // Or GCC would reorder the whole block's additions, and spill them.
      CWT_UNROLL for (int i = 0; i < kRows * kVectors; ++i)
          keep_in_register(sums[i / kVectors][i % kVectors]);
    };
    if (first < ahead.count) {
      CWT_UNROLL for (int k = 0; k < F::kBlock; ++k) ahead.prefetch(first + k);
    }
    if (first + F::kBlock <= depth) {
      CWT_UNROLL for (int k = 0; k < F::kBlock; ++k) add(first + k);
    } else {
      _Pragma("GCC unroll 1") for (int64_t k = first; k < depth; ++k) add(k);
    }
    CWT_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      totals[i] = totals[i] + F::widen(sums[i / kVectors][i % kVectors]);
    }
  }
  CWT_UNROLL for (int row = 0; row < kRows; ++row) {
    Words products[kVectors];
    CWT_UNROLL for (int v = 0; v < kVectors; ++v) products[v] = totals[row * kVectors + v];
    finish(row, products);
  }
}

// The same in Winograd's form, whose sums must start from the offsets of both operands.
template <class T, class F, int kRows, int kVectors, class Start, class Left, class Right,
          class Finish>
  requires kCrosses<F, kRows>
CWT_INLINE void sum_tile(int64_t depth, Lines ahead, Start start, Left left, Right right,
                         Finish finish) {
  typename F::Sum sums[kRows][kVectors] = {};
  start(sums);
  const auto cross = [&](int64_t k) CWT_INLINE_LAMBDA {
    Vector<T> columns[2][kVectors];
    CWT_UNROLL for (int i = 0; i < 2 * kVectors; ++i) {
      columns[i / kVectors][i % kVectors] = right(k + i / kVectors, i % kVectors);
    }
    CWT_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vector<T> first = left(row, k), second = left(row, k + 1);
      CWT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = F::add_products(sums[row][v], F::add_words(first, columns[1][v]),
                                       F::add_words(second, columns[0][v]));
      }
    }
  };
  constexpr int kLeftOver = kLanes<T> % kCrossingPeriod;
  static_assert(kLeftOver <= 1);
  int64_t k = 0;
  while (k + kLanes<T> <= depth) {
    const int64_t end = kLeftOver ? k + kLanes<T> - 1 : depth / kLanes<T> * kLanes<T>;
    _Pragma("GCC unroll 1") for (; k < end; k += kCrossingPeriod) {
      if (k < ahead.count) {
        CWT_UNROLL for (int i = 0; i < kCrossingPeriod; ++i) ahead.prefetch(k + i);
      }
      cross(k);
      if (kCrossingPeriod > 2) add_to_tile<T, F>(sums, k + 2, left, right);
    }
    if (kLeftOver == 0) break;
    if (k < ahead.count) ahead.prefetch(k);
    add_to_tile<T, F>(sums, k++, left, right);
  }
  _Pragma("GCC unroll 1") for (; k < depth; ++k) add_to_tile<T, F>(sums, k, left, right);
  CWT_UNROLL for (int row = 0; row < kRows; ++row) finish(row, sums[row]);
}

// A tile that is wider than any panel goes on into the next ones.
template <class T, class F, bool kFooter, int kFold, int kRows, int kVectors>
CWT_INLINE void multiply_tile(const T* sources, T* sums, Links links, const T* panel, int64_t folds,
                              Lines ahead) {
  using Sum = typename F::Sum;
  constexpr int kSums = ceil_div(kVectors, kFold);
  const T* rows[kRows];
  CWT_UNROLL for (int row = 0; row < kRows; ++row) {
    rows[row] = sources + links.source[row];
    prefetch<kSums>(sums + links.sum[row]);
  }
  asm("" : "+r"(links.sum));  // or GCC would spill each address, to reuse it when storing
  const auto weights = [&](int64_t k, int v) CWT_INLINE_LAMBDA {
    constexpr int kEach = kVectors > kWidePanelVectors<F> ? kPanelVectors : kVectors;
    const int64_t depth = kFooter ? depth_with_footer(folds, F::kBlock) : folds;
    return load(panel + ((v / kEach * depth + k) * kEach + v % kEach) * kLanes<T>);
  };
  const auto footer = [&](FooterRow row, int v)
                          CWT_INLINE_LAMBDA { return weights(folds + row, v); };
  Vector<T> biases[kVectors], scales[kVectors];
  sum_tile<T, F, kRows, kVectors>(
      folds, ahead,
      [&](Sum(&offsets)[kRows][kVectors]) CWT_INLINE_LAMBDA {
        if constexpr (kCrosses<F, kRows> || F::kSourceOffset != 0) {
          CWT_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
            Sum& offset = offsets[i / kVectors][i % kVectors];
            offset = Sum(footer(kOffsetRows, i % kVectors));
            if (kCrossed<F>) offset -= Sum(splat(rows[i / kVectors][kRowOffset]));
          }
        }
      },
      [&](int row, int64_t k)
          CWT_INLINE_LAMBDA { return load_repeated<kFold>(rows[row] + k * kFold); },
      weights,
      // Row by row, so that two links may add to the same sum.
      [&](int row, const auto* products) CWT_INLINE_LAMBDA {
        Vector<T> padded[kSums * kFold] = {};
        CWT_UNROLL for (int v = 0; v < kVectors; ++v) {
          if (kFooter && row == 0) biases[v] = footer(kBiasRow, v);
          if constexpr (F::kScaled) {
            if (row == 0) scales[v] = footer(kScaleRow, v);
            padded[v] = as_floats(products[v]) * scales[v] * rows[row][kRowScale] + biases[v];
          } else {
            padded[v] = kFooter ? products[v] + biases[v] : products[v];
          }
        }
        const T* addend = sums + links.addend[row];
        T* sum = sums + links.sum[row];
        CWT_UNROLL for (int v = 0; v < kSums; ++v) {
          store(sum + v * kLanes<T>,
                sum_each<kFold>(padded + v * kFold) + load(addend + v * kLanes<T>));
        }
      });
}

// One call for many tiles, since a shallow one is hardly longer than a call.
template <class T, class F, bool kFooter, int kFold, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tiles(const T* sources, T* sums, const Links& all,
                                              Range rows, const T* panel, int64_t folds,
                                              Lookahead& lookahead) {
  if (folds < 1) __builtin_unreachable();
  for (int64_t first = rows.begin; first < rows.end; first += kRows) {
    multiply_tile<T, F, kFooter, kFold, kRows, kVectors>(
        sources, sums, all.part({first, first + kRows}), panel, folds, lookahead.take(folds));
  }
}

// Follows `links` for some columns of the packed `weights`. Going `backwards` on every other step
// starts with the panels that are still in cache. Sources must be zero to the end of their last
// fold. `depth` is in words, and does not count a footer.
template <class F, int kFold = 1, bool kFooter = false, class T>
void multiply(T* arena, const Links& links, const T* weights, int64_t depth, Range columns,
              bool wide, Lookahead& lookahead, bool backwards) {
  const Panels<T, F, kFold> panels(columns, wide);
  const auto nth = [&](int64_t index) {
    return panels[backwards ? panels.count - 1 - index : index];
  };
  const int64_t folds = ceil_div(depth, kFold);
  depth = kFooter ? depth_with_footer(folds, F::kBlock) : folds * kFold;
  const bool cached = depth * columns.size() * int64_t{sizeof(T)} <= kCachedBytes;
  for (int64_t index = 0; index < panels.count; ++index) {
    const auto panel = nth(index), next = nth(index + 1);
    // A lone row takes several whole panels at once, which keeps more of their loads in flight.
    // That sums in another order, so the groups must be the same in both directions.
    constexpr int kAtOnce = kSumsInFlight / kPanelVectors;
    const int64_t first = (backwards ? panels.count - 1 - index : index) / kAtOnce * kAtOnce;
    if (links.count == 1 && first + kAtOnce <= panels.count &&
        panels[first].vectors == kPanelVectors &&
        panels[first + kAtOnce - 1].vectors == kPanelVectors) {
      const int64_t column = panels[first].column;
      multiply_tile<T, F, kFooter, kFold, 1, kSumsInFlight>(arena, arena + column, links,
                                                            weights + column * depth, folds, {});
      index += kAtOnce - 1;
      continue;
    }
    if (!cached) {
      const int64_t size = index + 1 < panels.count ? next.width() * depth : 0;
      lookahead.put_first(Lines::of(weights + next.column * depth, size));
    }
    for_each_height<F, kFold>(links.count, panel.vectors,
                              [&](auto height, auto vectors, Range rows) CWT_INLINE_LAMBDA {
                                multiply_tiles<T, F, kFooter, kFold, height, vectors>(
                                    arena, arena + panel.column, links, rows,
                                    weights + panel.column * depth, folds, lookahead);
                              });
  }
}

}  // namespace cwt::cpu::CWT_ISA
