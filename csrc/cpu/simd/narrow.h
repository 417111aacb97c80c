// Rounding the operands of a product to a narrow format. Word i of `words` holds the values
// i, i + words, i + 2 × words and so on, so that narrowing never moves a value between lanes.
//
// Frozen or integer weights come with a gain for each column of the source: the root mean square of
// its weights. They are divided by it and the source is multiplied, so a row is rounded according
// to what each value adds to the gates, whatever its units (as in SmoothQuant, Xiao et al. 2023).
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "cpu/simd/formats.h"
#include "cpu/wiring.h"

namespace cwt::cpu::CWT_ISA {

// Keeps the scale of a row or column of zeros finite.
constexpr float kSmallestRange = 1e-15f;

CWT_INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffff); }

// On the bits, which is one instruction and orders magnitudes rightly.
constexpr auto larger = [](Floats a, Floats b) CWT_INLINE_LAMBDA {
  using Ints = Vector<int32_t>;
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
};

// The magnitude that becomes the largest integer, given the largest magnitude, the sum of all the
// squares, and their largest sum over half a block.
template <class F>
CWT_INLINE float range_for(float largest, float squares, float largest_half) {
  if constexpr (kBlocked<F>) {
    largest = std::max(largest, std::sqrt(largest_half) * (F::kLargest / F::kLargestNorm));
  }
  return (F::kByNorm ? std::sqrt(squares) : largest) + kSmallestRange;
}

// Narrows a vector of columns, held as `depth` rows in `strip`, to rows that lie `stride` apart.
template <class F>
void narrow_columns(const float* strip, int64_t depth, const float* gains, float* to,
                    int64_t stride) {
  const int64_t words = ceil_div(depth, F::kGroup);
  const auto for_each_word = [&](Floats factor, auto visit) CWT_INLINE_LAMBDA {
    for (int64_t word = 0; word < words; ++word) {
      Floats values[F::kGroup] = {};
      CWT_UNROLL for (int i = 0; i < F::kGroup; ++i) {
        const int64_t k = word + i * words;
        if (k >= depth || (gains && gains[k] == 0)) continue;
        values[i] = load(strip + k * kLanes<float>);
        if (gains) values[i] = values[i] / gains[k] * factor;
      }
      visit(word, values);
    }
  };

  Floats factor = splat(1.f);
  if constexpr (F::kScaled) {
    Floats largest{}, squares{}, halves[2] = {}, largest_half{};
    for_each_word(factor, [&](int64_t index, const Floats(&values)[F::kGroup]) {
      if (index % F::kBlock == 0) halves[0] = halves[1] = Floats{};
      for (int i = 0; i < F::kGroup; ++i) {
        squares += values[i] * values[i];
        largest = larger(largest, magnitude(values[i]));
        if (!kBlocked<F>) continue;
        largest = larger(largest, magnitude(values[i] + values[i ^ 1]));
        largest_half = larger(largest_half, halves[i / 2] += values[i] * values[i]);
      }
    });
    Floats range;
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      range[lane] = range_for<F>(largest[lane], squares[lane], largest_half[lane]);
    }
    factor = F::kLargest / range;
    store(to + (words + kScaleRow) * stride, 1 / factor);
  }

  typename F::Sum offset{};  // what a source of zeros would give
  for_each_word(factor, [&](int64_t index, const Floats(&values)[F::kGroup]) CWT_INLINE_LAMBDA {
    const Floats word = F::template word<false>(values);
    store(to + index * stride, word);
    if constexpr (F::kScaled) {
      if (index % F::kBlock == 0) offset = typename F::Sum{};
      if constexpr (kCrossed<F>) {
        if (index < words / kLanes<float> * kLanes<float> &&
            starts_crossing(index % kLanes<float> - 1)) {
          offset = F::add_products(offset, load(to + (index - 1) * stride), word);
        }
      } else {
        offset = F::add_products(offset, F::template word<true>({}), word);
      }
      store(to + (words + kOffsetRows + index / F::kBlock) * stride, Floats(-offset));
    }
  });
}

// Narrows `width` values to `words`, with a RowHeader before them. Says whether it
// did; a row that is not finite is never narrowed if there are gains.
template <class F>
CWT_INLINE bool narrow_row(const float* row, int64_t width, const float* gains, int64_t words,
                           float* to) {
  const auto for_each_word = [&](auto visit) CWT_INLINE_LAMBDA {
    const auto read_and_visit = [&](int64_t word, bool whole) CWT_INLINE_LAMBDA {
      Floats values[F::kGroup];
      CWT_UNROLL for (int i = 0; i < F::kGroup; ++i) {
        const int64_t k = word + i * words, left = std::min(width - k, words - word);
        const int64_t count = whole ? kLanes<float> : std::clamp<int64_t>(left, 0, kLanes<float>);
        values[i] = load(row + k, count);
        if (F::kScaled || gains) values[i] *= load(gains + k, count);
      }
      visit(word, values);
    };
    int64_t word = 0;
    for (; word + (F::kGroup - 1) * words + kLanes<float> <= width; word += kLanes<float>) {
      read_and_visit(word, true);
    }
    for (; word < words; word += kLanes<float>) read_and_visit(word, false);
  };

  float factor = 1;
  if (F::kScaled || gains) {
    Floats largest{}, squares{}, largest_half{};
    for_each_word([&](int64_t, Floats(&values)[F::kGroup]) CWT_INLINE_LAMBDA {
      if constexpr (F::kGroup == 1) squares += values[0] * values[0];
      CWT_UNROLL for (int i = 0; i + 1 < F::kGroup; i += 2) {
        const Floats pair = values[i] * values[i] + values[i + 1] * values[i + 1];
        squares += pair;
        largest = larger(largest, larger(magnitude(values[i]), magnitude(values[i + 1])));
        if constexpr (kBlocked<F>)
          largest_half = larger(largest_half, reduce<F::kBlock>(pair, std::plus()));
      }
    });
    const auto of_all = [](Floats lanes, auto combine)
                            CWT_INLINE_LAMBDA { return reduce<kLanes<float>>(lanes, combine)[0]; };
    const float total = of_all(squares, std::plus());
    if (!(total <= F::kLargestSums * F::kLargestSums)) return false;
    if constexpr (F::kScaled) {
      const float range =
          range_for<F>(of_all(largest, larger), total, of_all(largest_half, larger));
      factor = F::kLargest / range;
      to[kRowScale] = range * (1 / F::kLargest);
    }
  }
  typename F::Sum offsets{};
  for_each_word([&](int64_t word, Floats(&values)[F::kGroup]) CWT_INLINE_LAMBDA {
    CWT_UNROLL for (int i = 0; i < F::kGroup; ++i) values[i] *= factor;
    const Floats narrowed = F::template word<true>(values);
    store(to + word, narrowed);
    if constexpr (kCrossed<F>) {
      const auto partner = [](size_t lane) {
        return starts_crossing(lane) ? lane + 1 : kLanes<float>;
      };
      if (word + kLanes<float> <= words)
        offsets = F::add_products(offsets, narrowed, shuffle(narrowed, Floats{}, partner));
    }
  });
  if constexpr (kCrossed<F>)
    to[kRowOffset] = Floats(reduce<kLanes<float>>(offsets, std::plus()))[0];
  return true;
}

// Turns a product's links into links to narrowed copies of their rows, in a member's workspace.
class Narrower {
 public:
  struct Split {
    Links narrowed, exact;
  };

  Narrower(const Plan& plan, int64_t member)
      : workspace_(plan.workspace + member * plan.workspace_size),
        capacity_(plan.workspace_size > 0 ? plan.most_links() : 0),
        lists_(3 * capacity_) {}

  int64_t workspace() const { return workspace_; }

  // The lists fill from the front with narrowed links, and from the back with the others.
  template <class F>
  Split narrow_sources(float* arena, const Links& links, int64_t width, const float* gains,
                       int64_t words) {
    const int64_t stride = narrowed_stride(words);
    int64_t front = 0, back = capacity_;
    for (int64_t link = 0; link < links.count; ++link) {
      const int64_t to = workspace_ + front * stride + kLine;
      if (narrow_row<F>(arena + links.source[link], width, gains, words, arena + to)) {
        set(front++, to, links.addend[link], links.sum[link]);
      } else {
        set(--back, links.source[link], links.addend[link], links.sum[link]);
      }
    }
    return {listed({0, front}), listed({back, capacity_})};
  }

  // A weight's gradient sums over links, so here a word holds a value from each of two. Both
  // operands of the result are in `d_arena`.
  template <class F>
  Links pair_links(const float* arena, float* d_arena, const Links& links, int64_t depth,
                   Range columns) {
    static_assert(F::kGroup == 2);
    const int64_t pairs = ceil_div(links.count, 2), sums = round_up(depth, kLine);
    const int64_t stride = narrowed_stride(sums + columns.size());
    for (int64_t first = 0; first < pairs; ++first) {
      const int64_t second = first + pairs, to = workspace_ + first * stride;
      const auto pair = [&](const float* from, const int64_t* rows, int64_t size, float* words) {
        for (int64_t k = 0; k < size; k += kLanes<float>) {
          const Floats other = second < links.count ? load(from + rows[second] + k) : Floats{};
          store(words + k, F::template word<true>({load(from + rows[first] + k), other}));
        }
      };
      pair(arena, links.source, depth, d_arena + to);
      pair(d_arena + columns.begin, links.sum, columns.size(), d_arena + to + sums);
      set(first, to, kZeroRow, to + sums - columns.begin);
    }
    return listed({0, pairs});
  }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(float);

  const int64_t workspace_, capacity_;
  std::vector<int64_t> lists_;

  void set(int64_t index, int64_t source, int64_t addend, int64_t sum) {
    lists_[index] = source;
    lists_[capacity_ + index] = addend;
    lists_[2 * capacity_ + index] = sum;
  }

  Links listed(Range range) const {
    const int64_t* first = lists_.data() + range.begin;
    return {first, first + capacity_, first + 2 * capacity_, range.size()};
  }
};

}  // namespace cwt::cpu::CWT_ISA
