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

// Each band's weights on itself.
template <class T>
struct RecurrentWeights {
  Tensor<T> hidden[2];

  RecurrentWeights(const Parameters (&of)[2]) : hidden{of[0].hidden, of[1].hidden} {}

  // Zero beyond the band's sums or units.
  CWT_DEVICE T load(const Layout<T>& layout, const BandPlan& band, int sum, int source) const {
    if (sum >= layout.sums(band) || source >= band.units) return 0;
    return hidden[band.direction].load(0, layout.weight_row(band, sum), layout.unit(band, source));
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

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return int64_t{layout.sums(band)} * (band.width - first_column(band));
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int columns = band.width - first_column(band), sum = static_cast<int>(index / columns);
    const int column = first_column(band) + static_cast<int>(index - int64_t{sum} * columns);
    layout.operands().store(band.weights + int64_t{sum} * band.width + column,
                            weight(layout, band, layout.weight_row(band, sum), column));
  }

  CWT_DEVICE T weight(const Layout<T>& layout, const BandPlan& band, int row, int column) const {
    const auto& own = weights.of[band.direction];
    // Each bias has a column, since their sum would be rounded again in half precision.
    const int input = column - band.input_column;
    if (input >= 0 && input < layout.inputs) return own.input.load(0, row, input);
    if (input == layout.inputs) return own.input_bias.load(0, 0, row);
    if (input == layout.inputs + 1) return own.hidden_bias.load(0, 0, row);
#pragma unroll 1
    for (int other = band.direction; other <= band.index; other += layout.directions) {
      const BandPlan& source = layout.band(other);
      const int unit = column - band.column_of(source);
      if (unit >= 0 && unit < source.units)
        return own.hidden.load(0, row, layout.unit(source, unit));
    }
    return 0;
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
    return band.mma.blocks * band.mma.block_fragments() * band.mma.depth / 4;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    if constexpr (std::is_same_v<T, float>) {
      const MmaTiling& mma = band.mma;
      int rest = static_cast<int>(index);
      const auto next = [&](int size) {
        const int digit = rest % size;
        rest /= size;
        return digit;
      };
      const int per_word = mma.depth / kTileWords;
      const int part = next(per_word), word = next(4), lane = next(kWarp), warp = next(mma.warps());
      const int fragment = next(kTileFragments), tile = next(mma.round_tiles);
      const int round = next(mma.rounds), block = rest;

      const FragmentWord place(fragment, word, lane);
      const int inner = tile * mma.depth + place.inner * per_word + part;
      const int first_unit = block * mma.block_units;
      int sum = 4 * (first_unit + warp * kWarpUnits + place.output) + place.run, source = inner;
      if (pass == Pass::kBackward) {
        sum = 4 * first_unit + mma.slice(warp) * mma.round_tiles * mma.depth + inner;
        source = mma.run(warp, round) * kWarpOutputs + place.run * kWarpUnits + place.output;
      }
      const float weight = weights.load(layout, band, sum, source);
      layout.operands().store(band.fragments + index, as_operand(weight, layout.dtype));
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
    return lanes_for(static_cast<int>(smaller(band.width - band.operand_begin, 4 * kWarp)));
  }

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return band.firings * layout.batch * lanes(band);
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, lanes(band));
    const Timeline<T> timeline(layout, band, place.row);
    if (place.outer >= timeline.visits) return;
    const int64_t step = timeline.step(place.outer), outer = timeline.outer(step);
    const int64_t operand = band.operand(timeline.buffer_row(place.outer));
    const auto fill = [&](int first, int columns, auto load) {
      copy_row<T>(place.column, lanes(band), columns, load, [&](int column, T value) {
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
      fill(first, padded(source.units), [&](int unit) -> T {
        if (unit >= source.units) return 0;
        if (step == 0) return h0.load(band.direction, place.row, layout.unit(source, unit));
        return h ? h[unit] : 0;
      });
    }
  }
};

}  // namespace cwt::cuda
