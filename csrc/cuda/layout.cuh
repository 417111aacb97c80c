// Where a pass keeps its data, as kernels see it.
//
// Wiring runs one way, so bands are computed one after another, slowest first, and only a band's
// weights on itself are recurrent. A band's buffers have a row for each firing of each batch row,
// and none for dormant steps. The gates of a unit are adjacent.
#pragma once

#include "core/cell.h"
#include "core/schedule.h"
#include "cuda/mma_tiling.h"
#include "cuda/scalars.cuh"

namespace cwt::cuda {

enum class Method {
  kParallel,   // a unit's state never reaches its next firing, so all firings run at once
  kPlainLoop,  // one launch runs the time loop
  kMmaLoop,    // likewise, on tensor cores
  kStepwise,   // too wide for either: a product and a launch for each firing
};

// Products' operands come in runs of columns padded with zeros, as tensor cores need.
CWT_INLINE int padded(int columns) { return round_up(columns, 8); }

// One band in one direction.
struct BandPlan {
  int64_t period, firings, rows;
  int64_t origin, steps;  // the positions that this pass covers
  int64_t first_rows;     // where the table lists each firing's first row; -1 if evenly spaced
  int index, direction, units, first_segment, segments;
  Method method;
  bool cublas;  // for its bulk products
  Tiling tiling;
  MmaTiling mma;

  // An operand row is [input, 1, 1, the slower bands' previous h from fastest to slowest], so
  // that what is least often alive comes last. The band's own h is first if it is recurrent, and
  // otherwise last. A weight row matches.
  int input_column, input_end, slower_end, own_column;
  int width;                           // beyond it, all would be zero
  int padded_end;                      // the padded units of this band and the slower ones
  int operand_begin, d_operand_begin;  // the first columns that this pass stores
  int d_weight_parts;                  // the number of partial products

  // Offsets in the reserve. The initial h takes the `batch` rows before `h`.
  int64_t gates, h, c_before;
  // Offsets in the scratch. `carry` is the initial and then the last c, or the gradient of c.
  int64_t tiles, carry, step_outputs, d_h, d_operands, d_weights;
  // Likewise, in the call's dtype.
  int64_t weights, operands, fragments, step_inputs, d_sums;

  CWT_INLINE bool recurrent() const { return method != Method::kParallel; }

  // Where its operand rows have the h of itself or of a slower band.
  CWT_INLINE int column_of(const BandPlan& source) const {
    return source.index == index ? own_column : slower_end - source.padded_end;
  }

  // The offsets of a row's column zero.
  CWT_INLINE int64_t operand(int64_t row) const {
    return operands + row * (width - operand_begin) - operand_begin;
  }
  CWT_INLINE int64_t d_operand(int64_t row) const {
    return d_operands + row * (width - d_operand_begin) - d_operand_begin;
  }
};

// Units that are adjacent both in their band and in the layer.
struct UnitSegment {
  int offset, unit;
};

// The last index below `count` where a condition holds. It holds for zero, and then stops once.
template <class Condition>
CWT_DEVICE int last_where(int count, Condition holds) {
  int low = 0;
#pragma unroll 1
  while (count - low > 1) {
    const int middle = low + (count - low) / 2;
    (holds(middle) ? low : count) = middle;
  }
  return low;
}

// Gives the column of a band's unit in the caller's states. Few bands have a third segment, so the
// first and the last are kept at hand.
class UnitMap {
 public:
  CWT_DEVICE UnitMap(const UnitSegment* segments, int count)
      : segments_(segments), count_(count), first_(segments[0]), last_(segments[count - 1]) {}

  CWT_DEVICE int operator()(int own) const {
    UnitSegment segment = own < last_.offset ? first_ : last_;
    if (count_ > 2) {
      segment = segments_[last_where(count_, [&](int i) { return segments_[i].offset <= own; })];
    }
    return segment.unit + own - segment.offset;
  }

 private:
  const UnitSegment* segments_;
  int count_;
  UnitSegment first_, last_;
};

struct WeightRows {
  static constexpr int kNone = -1;  // the sum's weights are zero
  int input, hidden;
};

struct Span {
  int begin, end;
};

template <class T>
struct Layout {
  static constexpr int kInlineWords = 340;

  T* reserve;
  T* scratch;
  int64_t steps, batch, clock;
  int inputs, hidden, gates, directions, band_count;
  Cell cell;
  Dtype dtype;
  bool packed;
  bool save;  // whether the gates are kept for a backward pass

  // The table has the bands, slowest first with directions side by side, and then these parts.
  int64_t segments;
  int64_t lengths;  // packed rows only: each batch row's length, then each position's first row
  // It travels with every launch if it fits.
  const int64_t* uploaded;
  int64_t words[kInlineWords];

  CWT_DEVICE const int64_t* table() const { return uploaded ? uploaded : words; }

  CWT_DEVICE const BandPlan& band(int index) const {
    return reinterpret_cast<const BandPlan*>(table())[index];
  }

  CWT_INLINE bool gated() const { return is_gated(cell); }
  CWT_INLINE int sums(const BandPlan& band) const { return gates * band.units; }
  CWT_INLINE Array<T> operands() const { return {scratch, dtype}; }
  CWT_DEVICE int64_t length(int64_t row) const { return packed ? table()[lengths + row] : steps; }

  // The outer index of a position in a Tensor that is shaped like the input.
  CWT_DEVICE int64_t outer(int64_t position) const {
    return packed ? table()[lengths + batch + position] : position;
  }

  CWT_DEVICE int64_t first_row(const BandPlan& band, int64_t firing) const {
    return band.first_rows < 0 ? firing * batch : table()[band.first_rows + firing];
  }

  CWT_DEVICE UnitMap units(const BandPlan& band) const {
    return {reinterpret_cast<const UnitSegment*>(table() + segments) + band.first_segment,
            band.segments};
  }

  CWT_DEVICE int unit(const BandPlan& band, int own) const { return units(band)(own); }

  // The rows of the caller's two matrices behind one of a band's sums.
  CWT_DEVICE WeightRows weight_rows(const BandPlan& band, int sum) const {
    const int gate = gated() ? sum % 4 : 0, own = unit(band, gated() ? sum / 4 : sum);
    if (cell != Cell::kGru || gate < 2) return {gate * hidden + own, gate * hidden + own};
    const int candidate = 2 * hidden + own;
    return {gate == 2 ? candidate : WeightRows::kNone, gate == 3 ? candidate : WeightRows::kNone};
  }
};

// A band's firings for one batch row, numbered as visits in the order they are computed.
// Steps count from the row's own start, which in reverse is its own last position.
template <class T>
class Timeline {
 public:
  static constexpr int64_t kInitial = -1;  // the visit that stands for the initial state
  static constexpr int64_t kNone = -2;

  const Schedule schedule;
  const int64_t row, visits, first_step;

  CWT_DEVICE Timeline(const Layout<T>& layout, const BandPlan& band, int64_t row)
      : schedule{steps_of(band, layout.length(row)), layout.clock + band.origin,
                 band.direction == 1},
        row(row),
        visits(schedule.firings(band.period)),
        first_step(schedule.wait(band.period, 0)),
        layout_(layout),
        band_(band) {}

  CWT_DEVICE int64_t step(int64_t visit) const { return first_step + visit * band_.period; }

  CWT_DEVICE int64_t outer(int64_t step) const {
    return layout_.outer(band_.origin + schedule.position(step));
  }

  // Firings are numbered by position. This is its own inverse.
  CWT_DEVICE int64_t firing(int64_t visit) const {
    return schedule.reverse ? visits - 1 - visit : visit;
  }

  // Where a visit is in the band's buffers.
  CWT_DEVICE int64_t buffer_row(int64_t visit) const {
    return row + (visit == kInitial ? -layout_.batch : layout_.first_row(band_, firing(visit)));
  }

  // The visit made on `step`, or kNone.
  CWT_DEVICE int64_t visit_on(int64_t step) const {
    const int64_t visit = latest(step);
    return visit != kInitial && this->step(visit) == step ? visit : kNone;
  }

  // The visit whose state the band has after `step`, or kNone for zeros. Step -1 is allowed.
  CWT_DEVICE int64_t state_after(int64_t step) const {
    return band_.recurrent() || step < 0 ? latest(step) : visit_on(step);
  }

  // That state's h, or null for zeros.
  CWT_DEVICE const T* h_after(int64_t step) const {
    const int64_t visit = state_after(step);
    return visit == kNone ? nullptr : layout_.reserve + (band_.h + buffer_row(visit) * band_.units);
  }

  // The last visit up to and including `step`.
  CWT_DEVICE int64_t latest(int64_t step) const {
    return step < first_step ? kInitial : (step - first_step) / band_.period;
  }

 private:
  const Layout<T>& layout_;
  const BandPlan& band_;

  static CWT_DEVICE int64_t steps_of(const BandPlan& band, int64_t length) {
    return length < band.origin ? 0 : smaller(length - band.origin, band.steps);
  }
};

}  // namespace cwt::cuda
