// Between nn.LSTM's weight layout and packed panels. Only a term's own entries are touched.
#pragma once

#include "cpu/plan.h"
#include "cpu/simd/product.h"

namespace cwt::cpu::CWT_ISA {

// One of several near-equal parts of the panels of some gate columns.
struct Strips {
  Range columns;
  int64_t parts, part;
};

// One term of a direction's parameters, or of their gradients.
template <class T>
class TermWeights {
  using V = Vector<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  TermWeights(const Parameters& parameters, const BandPlan& band, const Term& term)
      : band_(band),
        term_(term),
        matrix_((term.source == kInput ? parameters.input : parameters.hidden).as<T>()),
        stride_((term.source == kInput ? parameters.input : parameters.hidden).shape[1]),
        bias_((term.source == kInput ? parameters.input_bias : parameters.hidden_bias).as<T>()),
        other_bias_(band.own_sums > 0 ? nullptr : parameters.hidden_bias.as<T>()) {}

  // Packs the transpose, with the bias as one more row, for forward.
  void pack_to_gates(Strips strips, T* packed) const {
    for_each_strip(strips, [&](const int64_t* rows, int64_t, int64_t offset, int64_t stride) {
      T* strip = packed + offset;
      for_each_square([&](int64_t unit, int64_t k, int64_t count) CWT_INLINE_LAMBDA {
        V square[kWidth];
        CWT_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load(at(rows[i], unit), count);
        transpose(square);
        CWT_UNROLL for (int i = 0; i < kWidth; ++i) {
          if (i < count) store(strip + (k + i) * stride, square[i]);
        }
      });
      if (biased()) store(strip + term_.width * stride, bias(rows));
    });
  }

  // The inverse, of the sum of `copies` gradients that lie `spacing` apart.
  void unpack_sum(Strips strips, const T* packed, int64_t copies, int64_t spacing) const {
    const auto sum = [&](int64_t offset) CWT_INLINE_LAMBDA {
      V total = load(packed + offset);
      for (int64_t copy = 1; copy < copies; ++copy) total += load(packed + copy * spacing + offset);
      return total;
    };
    for_each_strip(strips, [&](const int64_t* rows, int64_t real, int64_t offset, int64_t stride) {
      for_each_square([&](int64_t unit, int64_t k, int64_t count) CWT_INLINE_LAMBDA {
        V square[kWidth];
        CWT_UNROLL for (int i = 0; i < kWidth; ++i) {
          square[i] = i < count ? sum(offset + (k + i) * stride) : V{};
        }
        transpose(square);
        CWT_UNROLL for (int i = 0; i < kWidth; ++i) {
          if (i < real) store(at(rows[i], unit), square[i], count);
        }
      });
      if (!biased()) return;
      const V total = sum(offset + term_.width * stride);
      for (T* bias : {bias_, other_bias_}) {
        for (int i = 0; bias && i < real; ++i) bias[rows[i]] = total[i];
      }
    });
  }

  // Packs some columns of the source for backward. This is one of `parts` of the work.
  template <int kFold>
  void pack_to_source(Range columns, int64_t parts, int64_t part, T* packed) const {
    const Panels<T, kFold> panels(columns);
    const int64_t depth = round_up(band_.columns, kFold);
    const Range folds = share(depth / kFold, parts, part);
    for (int64_t index = 0; index < panels.count; ++index) {
      const auto panel = panels[index];
      for (const Segment& segment : term_.segments) {
        const int64_t begin = std::max(segment.offset, panel.column);
        const int64_t size =
            std::min(segment.offset + segment.size, panel.column + panel.width()) - begin;
        if (size <= 0) continue;
        T* const to = packed + panel.column * depth + (begin - panel.column) * kFold;
        for_each_vector<T>(folds, size, [&](int64_t k, int64_t i, int64_t count) CWT_INLINE_LAMBDA {
          fold<kFold>(k * kFold, segment.unit + begin - segment.offset + i, count,
                      to + (k * panel.width() + i) * kFold);
        });
      }
    }
  }

  // `multiply` by dot products, for calls with too few rows to repay packing.
  void multiply_unpacked(T* arena, const Links& links, Range columns, bool backwards) const {
    const int64_t strips = ceil_div(columns.size(), kWidth);
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t column = columns.begin + (backwards ? strips - 1 - strip : strip) * kWidth;
      const int64_t* rows = band_.weight_rows.data() + column;
      for (int64_t link = 0; link < links.count; ++link) {
        const V sum = dot_products(rows, arena + links.source[link]) +
                      load(arena + links.addend[link] + column);
        store(arena + links.sum[link] + column, biased() ? sum + bias(rows) : sum);
      }
    }
  }

 private:
  const BandPlan& band_;
  const Term& term_;
  T* const matrix_;
  const int64_t stride_;
  T* const bias_;
  T* const other_bias_;  // h's, where the input's term carries both

  CWT_INLINE T* at(int64_t row, int64_t unit) const { return matrix_ + unit + row * stride_; }
  bool biased() const { return term_.depth > term_.width; }

  // The rows of padding repeat the last one, and meet zeros.
  template <int kFold>
  CWT_INLINE void fold(int64_t gate, int64_t unit, int64_t count, T* to) const {
    V rows[kFold];
    CWT_UNROLL for (int i = 0; i < kFold; ++i) {
      rows[i] = load(at(band_.weight_rows[gate + i], unit), count);
    }
    transpose(rows);
    CWT_UNROLL for (int i = 0; i < kFold; ++i) {
      const int64_t left = count * kFold - i * kWidth;
      if (left > 0) store(to + i * kWidth, rows[i], std::min<int64_t>(left, kWidth));
    }
  }

  // Eight rows at a time, as that many addresses fit in registers.
  CWT_INLINE V dot_products(const int64_t* rows, const T* source) const {
    constexpr int kAtOnce = std::min(kWidth, 8), kGroups = kWidth / kAtOnce;
    V groups[kGroups];
    for (int group = 0; group < kGroups; ++group, rows += kAtOnce) {
      V dots[kAtOnce] = {};
      for_each_square([&](int64_t unit, int64_t k, int64_t count) CWT_INLINE_LAMBDA {
        const V factor = load(source + k, count);
        CWT_UNROLL for (int i = 0; i < kAtOnce; ++i) dots[i] +=
            factor * load(at(rows[i], unit), count);
      });
      groups[group] = sum_each<kAtOnce>(dots);
    }
    return sum_each<kGroups>(groups);
  }

  CWT_INLINE V bias(const int64_t* rows) const {
    int64_t gaps = 0;
    for (int i = 0; i < kWidth; ++i) gaps |= rows[i] - rows[0] - i;
    const auto read = [&](const T* from) CWT_INLINE_LAMBDA {
      if (gaps == 0) return load(from + rows[0]);
      V values;
      CWT_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = from[rows[i]];
      return values;
    };
    return other_bias_ ? read(bias_) + read(other_bias_) : read(bias_);
  }

  // visit(weight rows, how many are not padding, offset, stride) for each vector of packed columns.
  template <class Visit>
  void for_each_strip(Strips strips, Visit visit) const {
    const Range columns = strips.columns;
    const Panels<T> panels(columns);
    const Range part = share(panels.count, strips.parts, strips.part);
    for (int64_t index = part.begin; index < part.end; ++index) {
      const auto panel = panels[index];
      for (int64_t lane = 0; lane < panel.width(); lane += kWidth) {
        const int64_t column = panel.column + lane;
        visit(band_.weight_rows.data() + column, std::min<int64_t>(kWidth, columns.end - column),
              panel.column * term_.depth + lane, panel.width());
      }
    }
  }

  // visit(column of the matrix, index in the source, count) for each vector of the source.
  template <class Visit>
  CWT_INLINE void for_each_square(Visit visit) const {
    for (const Segment& segment : term_.segments) {
      for_each_vector<T>(segment.size, [&](int64_t i, int64_t count) CWT_INLINE_LAMBDA {
        visit(segment.unit + i, segment.offset + i, count);
      });
    }
  }
};

}  // namespace cwt::cpu::CWT_ISA
