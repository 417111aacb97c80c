// The time loop on ordinary arithmetic. A firing has two phases with a barrier after each: all
// workers multiply, then one thread for each unit adds up the slices and runs the cell.
#include "cuda/recurrence.cuh"
#include "cuda/time_loop.cuh"

namespace cwt::cuda {
namespace {

// The unit of a batch row that a thread runs the cell for, if any.
template <class T, int kRows>
struct Seat {
  int block_row, row, unit, firings;
  bool taken;

  CWT_DEVICE explicit Seat(const Loop<T>& loop) {
    block_row = threadIdx.x / loop.bands[0].units;
    unit = threadIdx.x % loop.bands[0].units;
    row = blockIdx.x * kRows + block_row;
    taken = block_row < kRows && row < loop.layout.batch;
    firings = taken ? loop.firings(row) : 0;
  }
};

template <class T, int kSlots>
constexpr int kResidentBlocks = kSlots == kFewSlots && sizeof(T) == sizeof(float) ? 2 : 1;

template <class T, int kSlots, int kRows>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T, kSlots>)
    forward_loop_kernel(const __grid_constant__ Loop<T> loop) {
  const Cells<T>& cells = loop.cells();
  const Seat<T, kRows> seat(loop);
  Walk walk(loop.firings(blockIdx.x * kRows), Pass::kForward);
  const Recurrence<T, kSlots, kRows> recurrence(loop.bands[0].tiling,
                                                loop.layout.scratch + loop.band().tiles);
  T* const input = recurrence.input(seat.block_row, seat.unit);
  const T* const output = recurrence.output(seat.block_row, loop.layout.gates * seat.unit);

  T c = 0;
  if (seat.taken) {
    *input = cells.h(loop.initial_row(seat.row), seat.unit);
    c = Carry<T>(loop.layout, loop.band(), seat.row, seat.unit).first_c();
  }
  // Loaded a firing ahead, so that global memory does not hold up the loop.
  Quad<T> next_sums = {};
  int next_row = 0;
  const auto prefetch = [&](int firing) {
    if (!among(firing, seat.firings)) return;
    next_row = loop.buffer_row(firing, seat.row);
    next_sums = cells.bulk_sums(next_row, seat.unit);
  };
  prefetch(walk.firing);
#pragma unroll 1
  for (; walk.going(); walk.advance()) {
    recurrence.multiply();
    const bool fires = among(walk.firing, seat.firings);
    const int row = next_row;
    Quad<T> sums = next_sums;
    if (fires && cells.gated()) recurrence.add_gate_sums(output, sums);
    if (fires && !cells.gated()) sums.at[0] += recurrence.sum(output);
    prefetch(walk.next());
    if (!fires) continue;
    const auto firing = cells.fire(sums, c);
    *input = firing.h;
    cells.record(row, seat.unit, firing);
  }
  if (seat.taken) Carry<T>(loop.layout, loop.band(), seat.row, seat.unit).last_c() = c;
}

template <class T, int kSlots, int kRows>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T, kSlots>)
    backward_loop_kernel(const __grid_constant__ Loop<T> loop) {
  const Cells<T>& cells = loop.cells();
  const Seat<T, kRows> seat(loop);
  Walk walk(loop.firings(blockIdx.x * kRows), Pass::kBackward);
  const Recurrence<T, kSlots, kRows> recurrence(loop.bands[0].tiling,
                                                loop.layout.scratch + loop.band().tiles);
  const Array<T> input{recurrence.input(seat.block_row, loop.layout.gates * seat.unit)};
  const T* const output = recurrence.output(seat.block_row, seat.unit);

  T dh = 0, dc = seat.taken ? Carry<T>(loop.layout, loop.band(), seat.row, seat.unit).d_c() : 0;
  typename Cells<T>::Saved next = {};
  T next_dh = 0;
  int row = 0;
  const auto prefetch = [&](int firing) {
    if (!among(firing, seat.firings)) return;
    row = loop.buffer_row(firing, seat.row);
    next = cells.saved(row, seat.unit);
    next_dh = cells.d_h(row, seat.unit);
  };
  prefetch(walk.firing);
#pragma unroll 1
  for (; walk.going(); walk.advance()) {
    const bool fires = among(walk.firing, seat.firings);
    if (fires)
      cells.store(input, 0, 0, cells.differentiate(row, seat.unit, next, next_dh + dh, dc));
    // Any earlier, these loads would need other registers, and copying them back would wait.
    prefetch(walk.next());
    recurrence.multiply();
    if (fires) dh = recurrence.sum(output);
  }
  if (seat.taken) {
    cells.d_h(loop.initial_row(seat.row), seat.unit) = dh;
    Carry<T>(loop.layout, loop.band(), seat.row, seat.unit).d_c() = dc;
  }
}

template <class T, int kSlots, int kRows>
auto kernel_for(Pass pass) {
  return pass == Pass::kForward ? forward_loop_kernel<T, kSlots, kRows>
                                : backward_loop_kernel<T, kSlots, kRows>;
}

template <class T, int kRows>
auto kernel_for(Pass pass, const Tiling& tiling) {
  return tiling.register_slots == kFewSlots    ? kernel_for<T, kFewSlots, kRows>(pass)
         : tiling.register_slots == kSomeSlots ? kernel_for<T, kSomeSlots, kRows>(pass)
                                               : kernel_for<T, kManySlots, kRows>(pass);
}

template <class T>
auto kernel_for(Pass pass, const Tiling& tiling) {
  if constexpr (std::is_same_v<T, float>) {
    return tiling.rows == 1 ? kernel_for<T, 1>(pass, tiling) : kernel_for<T, 2>(pass, tiling);
  } else {
    return kernel_for<T, kFewSlots, 1>(pass);
  }
}

}  // namespace

template <class T>
void run_plain_loop(const Plan<T>& plan, Span stage) {
  const BandPlan& band = plan.bands[stage.begin];
  const Tiling& tiling = band.tiling;
  const Layout<T>& layout = plan.layout;
  const dim3 grid(static_cast<unsigned>(ceil_div(layout.batch, tiling.rows)), layout.directions);
  plan.context.stream.launch(
      kernel_for<T>(plan.pass, tiling),
      {grid, tiling.threads(band.units), tiling.shared_quads() * sizeof(Quad<T>)},
      Loop<T>(plan, stage));
}

template void run_plain_loop(const Plan<float>&, Span);
template void run_plain_loop(const Plan<double>&, Span);

}  // namespace cwt::cuda
