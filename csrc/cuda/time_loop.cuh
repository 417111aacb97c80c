// The time loops run every firing of a recurrent band, in both directions, in one launch.
//
// Forward, they turn the bulk sums into gates, h and c. Backward, they turn d_h and d_c into d_sums
// and the gradient of the initial state. Batch rows are independent, so a block, or a cluster,
// takes its own through all their firings and never waits for another.
#pragma once

#include "cuda/cells.cuh"
#include "cuda/plan.cuh"

namespace cwt::cuda {

// A loop's argument. The grid's second dimension is the direction.
template <class T>
struct Loop {
  Layout<T> layout;
  BandPlan bands[2];
  Cells<T> cells_of[2];

  Loop(const Plan<T>& plan, Span stage)
      : layout(plan.layout),
        bands{plan.bands[stage.begin], plan.bands[stage.end - 1]},
        cells_of{{layout, bands[0]}, {layout, bands[1]}} {}

  CWT_DEVICE const BandPlan& band() const { return bands[blockIdx.y]; }
  CWT_DEVICE const Cells<T>& cells() const { return cells_of[blockIdx.y]; }

  // A packed row has only the first so many firings. Rows past the batch have none.
  CWT_DEVICE int firings(int row) const {
    return row < layout.batch ? static_cast<int>(Timeline<T>(layout, band(), row).visits) : 0;
  }

  CWT_DEVICE int buffer_row(int firing, int row) const {
    return static_cast<int>(layout.first_row(band(), firing)) + row;
  }

  CWT_DEVICE int initial_row(int row) const { return row - static_cast<int>(layout.batch); }
};

// A block's rows go through the firings together, so a shorter row joins late or leaves early.
struct Walk {
  int end, way, firing;

  // `firings` are those of the block's first row, which is the longest.
  CWT_DEVICE Walk(int firings, Pass pass) {
    const bool rising = (pass == Pass::kForward) == (blockIdx.y == 0);
    end = rising ? firings : -1;
    way = rising ? 1 : -1;
    firing = rising ? 0 : firings - 1;
  }

  CWT_DEVICE bool going() const { return firing != end; }
  CWT_DEVICE int next() const { return firing + way; }
  CWT_DEVICE void advance() { firing += way; }
};

CWT_DEVICE bool among(int firing, int firings) {
  return static_cast<unsigned>(firing) < static_cast<unsigned>(firings);
}

template <class T>
void run_plain_loop(const Plan<T>& plan, Span stage);

void run_mma_loop(const Plan<float>& plan, Span stage);

template <class T>
void run_time_loop(const Plan<T>& plan, Span stage) {
  const Method method = plan.bands[stage.begin].method;
  if (plan.layout.batch == 0) return;
  if (method == Method::kPlainLoop) run_plain_loop(plan, stage);
  if constexpr (std::is_same_v<T, float>) {
    if (method == Method::kMmaLoop) run_mma_loop(plan, stage);
  }
}

}  // namespace cwt::cuda
