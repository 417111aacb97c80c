// The forward pass. Wiring is one-way, so within a chunk the bands can run one after another,
// slowest first: all that a band reads from others is then a bulk product, and only its own
// weights take part in the serial steps.
#pragma once

#include "cpu/pass.h"
#include "cpu/scratch.h"
#include "cpu/simd/frozen_weights.h"
#include "cpu/simd/weights.h"
#include "cpu/simd/worker.h"

namespace cwt::cpu::CWT_ISA {

template <class T>
class Forward : Worker<T> {
  using Base = Worker<T>;
  using Base::plan_, Base::problem_, Base::team_, Base::member_, Base::wiring_, Base::narrower_,
      Base::lookahead_, Base::chunk_, Base::own_rows_, Base::meet_team;

 public:
  using Pass = ForwardPass;

  static Packing packing(const Pass& pass) {
    const Problem& problem = pass.problem;
    const int64_t widest = std::max(problem.input_size, problem.config.bands[0].size);
    const bool cross = pass.spare_adders && repays_crossing(problem.batch, widest);
    if (pass.frozen) return frozen_packing<T>(pass.frozen->precision, cross);
    if (!problem.lowered || ForBfloat16::kGroup > 1 || problem.total_rows < kFewestScaledRows) {
      return Base::packing(problem);
    }
    // With no instruction for bfloat16, forward multiplies as a frozen layer would.
    Packing stand_in = frozen_packing<T>(Precision::kBfloat16, cross);
    stand_in.frozen = false;
    return stand_in;
  }

  static std::shared_ptr<const Buffer> frozen(const Pass& pass, const Plan& plan) {
    return pass.frozen ? frozen_weights(*pass.frozen, plan) : nullptr;
  }

  static int64_t weights_size(const Plan& plan) { return packs(plan) ? plan.to_gates_size : 0; }
  static int64_t team_size(const Pass&, const Plan& plan) { return plan.arena_size; }

  Forward(const Pass& pass, const Plan& plan, int64_t thread, const Scratch<T>& scratch,
          std::span<Arrivals> arrivals)
      : Base(plan, thread, arrivals),
        pass_(pass),
        scratch_(scratch),
        arena_(scratch.of_team(team_)),
        weights_(pass.frozen || packs(plan) ? scratch.weights(team_) : nullptr) {}

  void run() {
    // A stream's next call then starts with the weights that this one leaves in cache.
    static thread_local bool odd_call;
    odd_call_ = odd_call = !odd_call;
    if (member_ == 0) std::fill(arena_ + kZeroRow, arena_ + plan_.inputs, 0);
    this->end_h_with_ones(arena_);
    if (this->thread_ == 0 && pass_.reserve.data) clear_spare_records();
    if (packs(plan_)) pack();
    for (const Block& block : plan_.partition.blocks) {
      if (block.team == team_) run_block(block);
    }
  }

 private:
  // Packing costs about as much as this many rows of dot products.
  static constexpr int64_t kMostUnpackedRows = 3;

  const Pass& pass_;
  const Scratch<T>& scratch_;
  T* const arena_;
  T* const weights_;
  bool odd_call_ = false;

  static bool packs(const Plan& plan) {
    return !plan.packing.frozen && plan.problem.total_rows > kMostUnpackedRows;
  }

  // So that the whole reserve is a function of the arguments, as torch's operators must be.
  void clear_spare_records() const {
    for (const BandPlan& band : plan_.bands) {
      std::fill_n(pass_.reserve.as<T>() + band.records.spare.begin, band.records.spare.size(), 0);
    }
  }

  void pack() {
    const auto meet_packers = [&] { scratch_.packers > 1 ? this->meet_all() : meet_team(); };
    if (plan_.packing.has_gains) {
      const int64_t parts = scratch_.packers * plan_.partition.members;
      measure_gains(plan_, parts, this->thread_ % parts, weights_);
      meet_packers();
    }
    for (const BandPlan& band : plan_.bands) {
      const Strips strips{band.slices[member_].columns, scratch_.packers, team_ % scratch_.packers};
      for (const Term& term : band.terms) {
        pack_to_gates(plan_, band, term, strips, arena_ + narrower_.workspace(), weights_);
      }
    }
    meet_packers();
  }

  void run_block(const Block& block) {
    const bool has_c = problem_.config.cell == Cell::kLstm;
    this->enter(block);
    for (const BandPlan& band : plan_.bands) {
      copy(this->state_rows(problem_.h0), rows_at(band, band.h), own_rows_, band.band.segments);
      if (has_c)
        copy(this->state_rows(problem_.c0), rows_at(band, band.c), own_rows_, band.band.segments);
    }
    for (const Chunk& chunk : block.chunks) {
      this->enter(chunk);
      this->copy_inputs_in(arena_);
      look_ahead(chunk, &chunk == &block.chunks.back() ? nullptr : &chunk + 1);
      meet_team();
      for (int64_t index = std::ssize(plan_.bands) - 1; index >= 0; --index) {
        run_band(plan_.bands[index], wiring_.bands[index]);
      }
      copy_outputs_out();
      carry_state();
    }
    this->leave_chunks();
    for (const BandPlan& band : plan_.bands) {
      copy(rows_at(band, band.h), this->state_rows(pass_.h_n), own_rows_, band.band.segments);
      if (has_c)
        copy(rows_at(band, band.c), this->state_rows(pass_.c_n), own_rows_, band.band.segments);
    }
  }

  void look_ahead(const Chunk& chunk, const Chunk* next) {
    lookahead_.clear();
    for (auto band = plan_.bands.rbegin(); band != plan_.bands.rend(); ++band) {
      Base::look_ahead(pass_.reserve, *band, chunk);
    }
    Base::look_ahead(pass_.output, chunk);
    if (next) Base::look_ahead(problem_.input, *next);
  }

  ArenaRows<T> rows_at(const BandPlan& band, int64_t offset) const {
    if (offset == kSilent) return {arena_ + kZeroRow, 0};
    return {arena_ + offset, band.stride};
  }

  void add_term(const BandPlan& band, const Term& term, Range range, const Slice& slice,
                bool backwards = false) {
    Links links = wiring_.links(range);
    if (term.narrow) {
      with_narrow_format<T>(plan_.packing, [&]<class F>(F) {
        const int64_t words = ceil_div(term.width, F::kGroup);
        const auto split = this->narrower_.template narrow_sources<F>(
            arena_, links, term.width, plan_.gains(term, weights_), words);
        multiply<F, 1, true>(arena_, split.narrowed, weights_ + term.to_gates, words, slice.columns,
                             band.wide_panels, lookahead_, backwards);
        links = split.exact;
      });
    }
    if (links.count == 0) return;
    if (weights_ && !term.narrow) {
      multiply<Exact<T>>(arena_, links, weights_ + term.to_gates, term.depth, slice.columns,
                         band.wide_panels, lookahead_, backwards);
    } else {
      with_weights<T>(problem_.parameters[plan_.direction], band, term, [&](const auto& weights) {
        weights.multiply_unpacked(arena_, links, slice.columns, backwards);
      });
    }
  }

  void run_band(const BandPlan& band, const BandWiring& wiring) {
    if (wiring.firings.empty()) return;
    for (size_t index = 0; index + band.recurrent < band.terms.size(); ++index) {
      add_term(band, band.terms[index], wiring.terms[index], band.slices[member_], odd_call_);
    }
    if (!band.shares_steps) meet_team();

    const auto records = this->records_of(band, wiring, pass_.reserve);
    for (size_t index = 0; index < wiring.firings.size(); ++index) {
      const Firing& firing = wiring.firings[index];
      if (remembers(firing) && band.shares_steps && index > 0) meet_team();
      for (const Slice& slice : this->stepped_slices(band)) {
        if (remembers(firing))
          add_term(band, band.terms.back(), firing.own, slice, (odd_call_ + index) % 2);
        fire(this->cell_rows(arena_, records(index), band, slice, firing), remembers(firing));
      }
    }
    meet_team();
  }

  void fire(const CellRows<T>& at, bool remembers) const {
    if constexpr (std::is_same_v<T, float>) {
      if (pass_.is_coarse()) return fire<CoarseMath>(at, remembers);
    }
    fire<Math>(at, remembers);
  }

  template <class M>
  void fire(const CellRows<T>& at, bool remembers) const {
    if (problem_.config.cell == Cell::kGru) {
      at.records ? gru_forward<M, true>(at) : gru_forward<M, false>(at);
    } else if (problem_.config.cell != Cell::kLstm) {
      elman_forward<M>(problem_.config.cell, at);
    } else if (remembers) {
      at.records ? lstm_forward<M, true, true>(at) : lstm_forward<M, true, false>(at);
    } else {
      at.records ? lstm_forward<M, false, true>(at) : lstm_forward<M, false, false>(at);
    }
  }

  void copy_outputs_out() const {
    for (int64_t step = 0; step < chunk_.steps; ++step) {
      const TensorRows output = this->output_rows(pass_.output, step);
      for (size_t index = 0; index < plan_.bands.size(); ++index) {
        const BandPlan& band = plan_.bands[index];
        copy(rows_at(band, wiring_.bands[index].slots[step + 1]), output, own_rows_,
             band.band.segments);
      }
    }
  }

  // Leaves each band's last state in its first slot.
  void carry_state() const {
    for (size_t index = 0; index < plan_.bands.size(); ++index) {
      const BandPlan& band = plan_.bands[index];
      const int64_t last = wiring_.bands[index].slots[chunk_.steps];
      if (last == kSilent) {
        clear(rows_at(band, band.h), own_rows_);
        clear(rows_at(band, band.c), own_rows_);
      } else if (last != band.h) {
        const int64_t first = own_rows_.begin * band.stride;
        std::copy_n(arena_ + last + first, own_rows_.size() * band.stride, arena_ + band.h + first);
      }
    }
  }
};

}  // namespace cwt::cpu::CWT_ISA
