// Between nn.LSTM's weight layout and packed panels. Only a term's own entries are touched.
#pragma once

#include "cpu/plan.h"
#include "cpu/simd/narrow.h"
#include "cpu/simd/product.h"

namespace cwt::cpu::CWT_ISA {

// One of several near-equal parts of the panels of some gate columns.
struct Strips {
  Range columns;
  int64_t parts, part;
};

// The depth of the weights that lead back from a band's gates.
template <class F, int kFold>
int64_t words_to_source(const BandPlan& band) {
  return round_up(ceil_div(band.columns, F::kGroup), kFold);
}

// One term of a direction's parameters, or of their gradients, held as S and used as T.
template <class T, class S>
class TermWeights {
  using V = Vector<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  TermWeights(const Parameters& parameters, const BandPlan& band, const Term& term)
      : band_(band),
        term_(term),
        matrix_((term.source == kInput ? parameters.input : parameters.hidden).as<S>()),
        stride_((term.source == kInput ? parameters.input : parameters.hidden).shape[1]),
        bias_((term.source == kInput ? parameters.input_bias : parameters.hidden_bias).as<S>()),
        other_bias_(band.own_sums > 0 ? nullptr : parameters.hidden_bias.as<S>()) {}

  // Packs the transpose, with the bias as one more row, for forward.
  void pack_to_gates(Strips strips, T* packed) const {
    for_each_strip<Exact<T>>(strips, band_.wide_panels, term_.depth,
                             [&](const int64_t* rows, int64_t, int64_t offset, int64_t stride) {
                               transpose_strip(rows, packed + offset, stride);
                               if (biased())
                                 store(packed + offset + term_.width * stride, bias(rows));
                             });
  }

  // The same in a narrow format, by way of `workspace`. The gains may be absent.
  template <class F>
  void pack_narrow(Strips strips, const T* gains, T* workspace, T* packed) const {
    const int64_t bias_row = ceil_div(term_.width, F::kGroup) + kBiasRow;
    for_each_strip<F>(strips, band_.wide_panels, term_.packed_depth,
                      [&](const int64_t* rows, int64_t, int64_t offset, int64_t stride) {
                        transpose_strip(rows, workspace, kWidth);
                        narrow_columns<F>(workspace, term_.width, gains, packed + offset, stride);
                        store(packed + offset + bias_row * stride, biased() ? bias(rows) : V{});
                      });
  }

  // This is one of `parts` of the work.
  void measure_gains(int64_t parts, int64_t part, T* all) const {
    for (const Segment& segment : term_.segments) {
      const Range own = share(segment.size, parts, part, kCacheLine / sizeof(T));
      T* const gains = all + segment.offset + own.begin;
      std::fill_n(gains, own.size(), 0);
      for (int64_t column = 0; column < band_.columns; ++column) {
        const S* row = at(band_.weight_rows[column], segment.unit + own.begin);
        for_each_vector<T>(own.size(), [&](int64_t k, int64_t count) CWT_INLINE_LAMBDA {
          const V weights = load(row + k, count);
          store(gains + k, load(gains + k, count) + weights * weights, count);
        });
      }
      for (int64_t k = 0; k < own.size(); ++k) gains[k] = std::sqrt(gains[k] / band_.columns);
    }
  }

  // The inverse, of the sum of `copies` gradients that lie `spacing` apart.
  void unpack_sum(Strips strips, const T* packed, int64_t copies, int64_t spacing) const {
    const auto sum = [&](int64_t offset) CWT_INLINE_LAMBDA {
      V total = load(packed + offset);
      for (int64_t copy = 1; copy < copies; ++copy) total += load(packed + copy * spacing + offset);
      return total;
    };
    for_each_strip<Exact<T>>(
        strips, true, term_.depth,
        [&](const int64_t* rows, int64_t real, int64_t offset, int64_t stride) {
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
          for (S* bias : {bias_, other_bias_}) {
            for (int i = 0; bias && i < real; ++i) store(bias + rows[i], splat(total[i]), 1);
          }
        });
  }

  // Packs some columns of the source for backward. This is one of `parts` of the work.
  template <class F, int kFold>
  void pack_to_source(Range columns, int64_t parts, int64_t part, T* packed) const {
    const Panels<T, F, kFold> panels(columns, band_.wide_panels);
    const int64_t depth = words_to_source<F, kFold>(band_);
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
          fold<F, kFold>(k * kFold, depth, segment.unit + begin - segment.offset + i, count,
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
  S* const matrix_;
  const int64_t stride_;
  S* const bias_;
  S* const other_bias_;  // h's, where the input's term carries both

  CWT_INLINE S* at(int64_t row, int64_t unit) const { return matrix_ + unit + row * stride_; }
  bool biased() const { return term_.depth > term_.width; }

  void transpose_strip(const int64_t* rows, T* strip, int64_t stride) const {
    for_each_square([&](int64_t unit, int64_t k, int64_t count) CWT_INLINE_LAMBDA {
      V square[kWidth];
      CWT_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load(at(rows[i], unit), count);
      transpose(square);
      CWT_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (i < count) store(strip + (k + i) * stride, square[i]);
      }
    });
  }

  // The rows of padding repeat the last one, and meet zeros.
  template <class F, int kFold>
  CWT_INLINE void fold(int64_t word, int64_t words, int64_t unit, int64_t count, T* to) const {
    V rows[kFold];
    CWT_UNROLL for (int i = 0; i < kFold; ++i) {
      const auto row = [&](int64_t gate) CWT_INLINE_LAMBDA {
        return load(at(band_.weight_rows[gate], unit), count);
      };
      if constexpr (F::kGroup == 1) {
        rows[i] = row(word + i);
      } else {
        rows[i] = F::template word<false>({row(word + i), row(word + i + words)});
      }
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
    const auto vector = [&](const S* from) CWT_INLINE_LAMBDA {
      if (gaps == 0) return load(from + rows[0]);
      V values;
      CWT_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = read(from + rows[i]);
      return values;
    };
    return other_bias_ ? vector(bias_) + vector(other_bias_) : vector(bias_);
  }

  // visit(weight rows, how many are not padding, offset, stride) for each vector of packed columns.
  template <class F, class Visit>
  void for_each_strip(Strips strips, bool wide, int64_t depth, Visit visit) const {
    const Range columns = strips.columns;
    const Panels<T, F> panels(columns, wide);
    const Range part = share(panels.count, strips.parts, strips.part);
    for (int64_t index = part.begin; index < part.end; ++index) {
      const auto panel = panels[index];
      for (int64_t lane = 0; lane < panel.width(); lane += kWidth) {
        const int64_t column = panel.column + lane;
        visit(band_.weight_rows.data() + column, std::min<int64_t>(kWidth, columns.end - column),
              panel.column * depth + lane, panel.width());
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

// Calls use(TermWeights) for the type that `parameters` have.
template <class T, class Use>
void with_weights(const Parameters& parameters, const BandPlan& band, const Term& term, Use use) {
  with_element<T>(parameters.input.dtype == Dtype::kBfloat16,
                  [&]<class S>(S) { use(TermWeights<T, S>(parameters, band, term)); });
}

// Writes one of `parts` of the gains of all the narrow terms, among a direction's `weights`.
template <class T>
void measure_gains(const Plan& plan, int64_t parts, int64_t part, T* weights) {
  for (const BandPlan& band : plan.bands) {
    for (const Term& term : band.terms) {
      if (!term.narrow) continue;
      with_weights<T>(plan.problem.parameters[plan.direction], band, term, [&](const auto& own) {
        own.measure_gains(parts, part, weights + term.gains);
      });
    }
  }
}

// Packs one of `parts` of a slice of a term for forward, among all of a direction's `weights`.
template <class T>
void pack_to_gates(const Plan& plan, const BandPlan& band, const Term& term, Strips strips,
                   T* workspace, T* weights) {
  with_weights<T>(plan.problem.parameters[plan.direction], band, term, [&](const auto& own) {
    if (!term.narrow) return own.pack_to_gates(strips, weights + term.to_gates);
    with_narrow_format<T>(plan.packing, [&]<class F>(F) {
      own.template pack_narrow<F>(strips, plan.gains(term, weights), workspace,
                                  weights + term.to_gates);
    });
  });
}

}  // namespace cwt::cpu::CWT_ISA
