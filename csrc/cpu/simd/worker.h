// What a thread needs in either pass: its place in the partition, and the current chunk's rows.
#pragma once

#include <vector>

#include "cpu/lookahead.h"
#include "cpu/plan.h"
#include "cpu/simd/cells.h"
#include "cpu/simd/narrow.h"
#include "cpu/simd/rows.h"
#include "cpu/threads.h"
#include "cpu/wiring.h"

namespace cwt::cpu::CWT_ISA {

// A band whose previous h is silent has no previous c either.
inline bool remembers(const Firing& firing) { return firing.own.size() > 0; }

template <class T>
class alignas(kCacheLine) Worker {
 protected:
  // Narrowing the weights on every call needs rows enough to repay it.
  static Packing packing(const Problem& problem) {
    const bool narrow = problem.lowered && problem.total_rows >= 16;
    return {kLanes<T>, narrow ? ForBfloat16::kGroup : 1};
  }

  const Plan& plan_;
  const Problem& problem_;
  const int64_t thread_, team_, member_;
  Wiring wiring_;
  Narrower narrower_;
  Lookahead lookahead_;
  Chunk chunk_ = {};
  Range own_rows_;  // those of the chunk that this member copies in and out

  // `arrivals` has a count for each thread at its team's meetings, then one at those of all.
  Worker(const Plan& plan, int64_t thread, std::span<Arrivals> arrivals)
      : plan_(plan),
        problem_(plan.problem),
        thread_(thread),
        team_(thread / plan.partition.members),
        member_(thread % plan.partition.members),
        wiring_(plan),
        narrower_(plan, member_),
        lookahead_(looks_ahead() ? kLookaheadSpans : 0),
        arrivals_(arrivals) {}

  void meet_team() {
    const int64_t members = plan_.partition.members;
    if (members > 1) meet(arrivals_[thread_], arrivals_.subspan(team_ * members, members));
  }

  void meet_all() {
    const std::span<Arrivals> all = arrivals_.last(plan_.partition.threads());
    meet(all[thread_], all);
  }

  // Members keep to the same rows through a block, so that copying needs no meetings.
  void enter(const Block& block) {
    meet_team();
    block_rows_ = share(block.rows.size(), plan_.partition.members, member_);
    own_rows_ = block_rows_;
    chunk_.first_row = block.rows.begin;
  }

  void leave_chunks() { own_rows_ = block_rows_; }

  void enter(const Chunk& chunk) {
    chunk_ = chunk;
    own_rows_ = {std::min(block_rows_.begin, chunk.rows), std::min(block_rows_.end, chunk.rows)};
    wiring_.lay_out(chunk);
  }

  // The slices whose steps this member takes: its own, or else the first member takes them all.
  std::span<const Slice> stepped_slices(const BandPlan& band) const {
    if (band.shares_steps) return {&band.slices[member_], 1};
    return {band.slices.data(), member_ == 0 ? band.slices.size() : 0};
  }

  TensorRows sequence_rows(const View& view, int64_t step, int64_t first_unit = 0) const {
    if (!view) return {};
    const int64_t position = plan_.schedule.position(chunk_.first_step + step);
    const int64_t unit_stride = view.strides[view.rank - 1];
    return {view.at(problem_.offset(view, position, chunk_.first_row) + first_unit * unit_stride),
            view.strides[view.rank - 2], unit_stride, view.dtype == Dtype::kBfloat16};
  }

  TensorRows output_rows(const View& view, int64_t step) const {
    return sequence_rows(view, step, plan_.direction * problem_.config.hidden_size);
  }

  TensorRows state_rows(const View& view) const {
    if (!view) return {};
    return {view.at(plan_.direction * view.strides[0] + chunk_.first_row * view.strides[1]),
            view.strides[1], view.strides[2], view.dtype == Dtype::kBfloat16};
  }

  ArenaRows<T> input_rows(T* arena, int64_t step) const {
    return {arena + plan_.inputs + step * plan_.partition.block_rows * plan_.input_stride,
            plan_.input_stride};
  }

  // For the GRU's own bias. Nothing writes over them.
  void end_h_with_ones(T* arena) const {
    const BandPlan& band = plan_.bands[0];
    if (band.own_sums == 0 || member_ > 0) return;
    for (int64_t row = band.h; row < band.c; row += band.stride) arena[row + band.band.size] = 1;
  }

  // So that autocast gives the same numbers whether or not the caller has cast the input. `rows`
  // are as wide as it, and stand for `tensor`.
  void round_as_if_cast(const View& tensor, ArenaRows<T> rows) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!problem_.lowered || tensor.dtype != Dtype::kFloat32) return;
      put<Mode::kAssign>(
          rows.data, rows.stride, own_rows_, problem_.input_size,
          [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
            return widen(to_bfloat16(load(rows.data + row * rows.stride + first, count)));
          });
    }
  }

  void copy_inputs_in(T* arena) const {
    for (int64_t step = 0; step < chunk_.steps; ++step) {
      const ArenaRows<T> rows = input_rows(arena, step);
      copy(sequence_rows(problem_.input, step), rows, own_rows_, plan_.input_segments());
      round_as_if_cast(problem_.input, rows);
      for (int64_t row = own_rows_.begin; problem_.bias && row < own_rows_.end; ++row) {
        rows.data[row * rows.stride + problem_.input_size] = 1;
      }
    }
  }

  // The records of a band's firings in this chunk, as a function of their index there.
  auto records_of(const BandPlan& band, const BandWiring& wiring, const View& reserve) const {
    const int64_t position = plan_.schedule.position(chunk_.first_step + wiring.wait);
    const int64_t first = plan_.schedule.firings_before(band.band.period, position);
    return [&, first](int64_t index) -> T* {
      if (!reserve.data) return nullptr;
      const int64_t firing = plan_.schedule.reverse ? first - index : first + index;
      return reserve.as<T>() + band.records.offset(firing, chunk_.first_row);
    };
  }

  CellRows<T> cell_rows(T* arena, T* records, const BandPlan& band, const Slice& slice,
                        const Firing& firing) const {
    return {.rows = chunk_.rows,
            .units = slice.units.size(),
            .sums = arena + firing.sums + slice.columns.begin,
            .sums_stride = band.gate_stride,
            .own_sums = band.own_sums,
            .h = arena + firing.h + slice.units.begin,
            .c = arena + band.c + slice.units.begin,
            .h_prev = remembers(firing) ? arena + firing.h_prev + slice.units.begin : nullptr,
            .stride = band.stride,
            .records = records ? records + slice.units.begin : nullptr,
            .record_stride = band.records.row_stride,
            .field = band.band.size,
            .has_forget = band.gates == 4};
  }

  // Queues a later chunk's rows of a tensor that is shaped like the input, if they are adjacent.
  void look_ahead(const View& view, const Chunk& chunk) {
    const int64_t width = view ? view.shape[view.rank - 1] : 0;
    if (!looks_ahead() || !view || view.strides[view.rank - 2] != width) return;
    for (int64_t step = chunk.first_step; step < chunk.first_step + chunk.steps; ++step) {
      const int64_t offset = problem_.offset(view, plan_.schedule.position(step), chunk.first_row);
      lookahead_.add(Lines::of(view.at(offset), chunk.rows * width * view.element_bytes()));
    }
  }

  // And a band's records.
  void look_ahead(const View& reserve, const BandPlan& band, const Chunk& chunk) {
    if (!looks_ahead() || !reserve.data) return;
    const int64_t ends[] = {plan_.schedule.position(chunk.first_step),
                            plan_.schedule.position(chunk.first_step + chunk.steps - 1)};
    const int64_t begin =
        plan_.schedule.firings_before(band.band.period, std::min(ends[0], ends[1]));
    const int64_t end =
        plan_.schedule.firings_before(band.band.period, std::max(ends[0], ends[1]) + 1);
    const int64_t firings = end - begin, spans = problem_.packed() ? firings : chunk.rows;
    for (int64_t span = 0; firings > 0 && span < spans; ++span) {
      const int64_t offset = problem_.packed() ? band.records.offset(begin + span, chunk.first_row)
                                               : band.records.offset(begin, chunk.first_row + span);
      lookahead_.add(Lines::of(reserve.as<T>() + offset,
                               (problem_.packed() ? chunk.rows : firings) * band.records.width));
    }
  }

 private:
  static constexpr int64_t kLookaheadSpans = 256;

  // Members share cache lines of these tensors, and a row or two are no burden on memory.
  bool looks_ahead() const {
    return plan_.partition.members == 1 && plan_.partition.block_rows > 2;
  }

  const std::span<Arrivals> arrivals_;
  Range block_rows_;
};

}  // namespace cwt::cpu::CWT_ISA
