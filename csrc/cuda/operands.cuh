// The jobs that arrange the factors of a pass's products.
#pragma once

#include "core/problem.h"
#include "cuda/elementwise.cuh"
#include "cuda/mma.cuh"

namespace cwt::cuda {

// Both directions' parameters, or their gradients.
template <class T>
struct LayerWeights {
  struct {
    Tensor<T> input, hidden, input_bias, hidden_bias;
  } of[2];

  LayerWeights(const Parameters (&parameters)[2]) {
    for (int direction = 0; direction < 2; ++direction) {
      const Parameters& own = parameters[direction];
      of[direction] = {own.input, own.hidden, own.input_bias, own.hidden_bias};
    }
  }
};

template <class T>
CWT_DEVICE T weight(const Tensor<T>& matrix, int row, int column) {
  return row == WeightRows::kNone ? 0 : matrix.load(0, row, column);
}

// Each band's weights on itself.
template <class T>
struct RecurrentWeights {
  Tensor<T> hidden[2];

  RecurrentWeights(const Parameters (&of)[2]) : hidden{of[0].hidden, of[1].hidden} {}

  // Zero beyond the band's sums or units.
  CWT_DEVICE T load(const Layout<T>& layout, const BandPlan& band, int sum, int source) const {
    if (sum >= layout.sums(band) || source >= band.units) return 0;
    return weight(hidden[band.direction], layout.weight_rows(band, sum).hidden,
                  layout.unit(band, source));
  }
};

// Copies the weights that a band is wired to into one matrix that matches its operand rows.
template <class T>
struct PackWeights {
  LayerWeights<T> weights;

  // The time loops have their own copies of the recurrent columns.
  static CWT_INLINE int first_column(const BandPlan& band) {
    return band.method == Method::kStepwise ? 0 : band.input_column;
  }

  static CWT_INLINE int lanes(const BandPlan& band) {
    return row_lanes(band.width - first_column(band));
  }

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return int64_t{layout.sums(band)} * lanes(band);
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = this->lanes(band);
    const Place place(index, layout.sums(band), lanes);
    const WeightRows rows = layout.weight_rows(band, static_cast<int>(place.row));
    const auto& own = weights.of[band.direction];
    const auto fill = [&](int first, int columns, auto load) {
      const int64_t start = band.weights + place.row * band.width + first;
      copy_row<T>(place.column, lanes, columns, load,
                  [&](int column, T value) { layout.operands().store(start + column, value); });
    };
    // Each bias has a column, since their sum would be rounded again in half precision.
    fill(band.input_column, band.input_end - band.input_column, [&](int column) -> T {
      if (column < layout.inputs) return weight(own.input, rows.input, column);
      const bool first = column == layout.inputs;
      const int row = first ? rows.input : rows.hidden;
      if (column > layout.inputs + 1 || row == rows.kNone) return 0;
      return (first ? own.input_bias : own.hidden_bias).load(0, 0, row);
    });

#pragma unroll 1
    for (int other = band.direction; other <= band.index; other += layout.directions) {
      const BandPlan& source = layout.band(other);
      const int first = band.column_of(source), count = source.units;
      if (first < first_column(band) || first >= band.width) continue;
      const UnitMap units = layout.units(source);
      fill(first, padded(count), [&](int unit) -> T {
        return unit < count ? weight(own.hidden, rows.hidden, units(unit)) : 0;
      });
    }
  }
};

// Copies a band's weights on itself into the order of its Tiling.
template <class T>
struct PackTiles {
  RecurrentWeights<T> weights;
  Pass pass;

  CWT_INLINE int64_t count(const Layout<T>&, const BandPlan& band) const {
    return 16 * band.tiling.slots * band.tiling.workers;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Tiling& tiling = band.tiling;
    const int element = static_cast<int>(index), own_output = element % 4;
    const int worker = element / 4 % tiling.workers, own_input = element / 4 / tiling.workers;
    const bool second = own_input / 4 >= tiling.main.slots;
    const Tiling::Round& round = second ? tiling.remainder : tiling.main;
    const int output = round.quad(worker) * 4 + own_output;
    const int input =
        4 * (round.slice(worker) * round.slots - (second ? tiling.main.slots : 0)) + own_input;
    const int quad = tiling.first_weight(own_input / 4, worker) + own_input % 4 * Tiling::kLine;
    const bool forward = pass == Pass::kForward;
    layout.scratch[band.tiles + 4 * quad + own_output] =
        weights.load(layout, band, forward ? output : input, forward ? input : output);
  }
};

// Likewise for its MmaTiling: by block, tile, fragment and thread.
template <class T>
struct PackFragments {
  RecurrentWeights<T> weights;
  Pass pass;

  CWT_INLINE int64_t count(const Layout<T>&, const BandPlan& band) const {
    return band.mma.blocks * band.mma.block_fragments();
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    if constexpr (std::is_same_v<T, float>) {
      const MmaTiling mma = band.mma;
      unsigned rest = static_cast<unsigned>(index);
      const auto next = [&](unsigned size) {
        const int digit = rest % size;
        rest /= size;
        return digit;
      };
      const int lane = next(kWarp), slice = next(mma.slices),
                group = next(mma.warps() / mma.slices);
      const int fragment = next(kTileFragments), tile = next(mma.round_tiles);
      const int round = next(mma.rounds), first_unit = rest * mma.block_units;
      const int run = group + round * mma.warps(), per_word = mma.depth / kTileWords;

      const auto load = [&](int element) {
        const FragmentWord place(fragment, per_word == 1 ? element : element / 2, lane);
        const int inner = (slice * mma.round_tiles + tile) * mma.depth + place.inner * per_word +
                          (element & (per_word - 1));
        const int output = run * kWarpOutputs + 4 * place.output + place.run;
        const bool forward = pass == Pass::kForward;
        const float weight = weights.load(layout, band, 4 * first_unit + (forward ? output : inner),
                                          forward ? inner : output);
        return as_operand(weight, layout.dtype);
      };
#pragma unroll 1
      for (int first = 0; first < 4 * per_word; first += 4) {
        const Quad<T> values{{load(first), load(first + 1), load(first + 2), load(first + 3)}};
        layout.operands().store(band.fragments + index * 4 * per_word + first, values);
      }
    }
  }
};

// Writes an operand row for each firing. Going forward, a parallel band's h is left zero: that
// band writes it when it fires.
template <class T>
struct GatherOperands {
  Tensor<T> input, h0;
  Pass pass;

  static CWT_INLINE int lanes(const BandPlan& band) {
    return row_lanes(band.width - band.operand_begin);
  }

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return band.firings * layout.batch * lanes(band);
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = this->lanes(band);
    const Place place(index, layout.batch, lanes);
    const Timeline<T> timeline(layout, band, place.row);
    if (place.outer >= timeline.visits) return;
    const int64_t step = timeline.step(place.outer), outer = timeline.outer(step);
    const int64_t operand = band.operand(timeline.buffer_row(place.outer));
    const auto fill = [&](int first, int columns, auto load) {
      copy_row<T>(place.column, lanes, columns, load, [&](int column, T value) {
        layout.operands().store(operand + first + column, value);
      });
    };
    fill(band.input_column, band.input_end - band.input_column, [&](int column) {
      return column < layout.inputs ? input.load(outer, place.row, column)
                                    : T(column < layout.inputs + 2);
    });

#pragma unroll 1
    for (int other = band.direction; other <= band.index; other += layout.directions) {
      const BandPlan& source = layout.band(other);
      const int first = band.column_of(source);
      if (first < band.operand_begin || first >= band.width) continue;
      const bool known = step > 0 && (source.recurrent() || pass == Pass::kBackward);
      const T* h = known ? Timeline<T>(layout, source, place.row).h_after(step - 1) : nullptr;
      const int count = source.units;
      if (step == 0) {
        const UnitMap units = layout.units(source);
        fill(first, padded(count), [&](int unit) -> T {
          return unit < count ? h0.load(band.direction, place.row, units(unit)) : 0;
        });
      } else {
        fill(first, padded(count), [&](int unit) -> T { return h && unit < count ? h[unit] : 0; });
      }
    }
  }
};

}  // namespace cwt::cuda
