// The backward pass: forward's chunks, bands and terms in reverse. Weight gradients are summed
// chunk by chunk while their rows are in cache, by each team apart, then in a fixed order.
#pragma once

#include "cpu/pass.h"
#include "cpu/scratch.h"
#include "cpu/simd/outer_product.h"
#include "cpu/simd/weights.h"
#include "cpu/simd/worker.h"

namespace cwt::cpu::CWT_ISA {

template <class T>
class Backward : Worker<T> {
  using Base = Worker<T>;
  using Base::plan_, Base::problem_, Base::team_, Base::member_, Base::wiring_, Base::lookahead_,
      Base::chunk_, Base::own_rows_, Base::meet_team;

 public:
  using Pass = BackwardPass;

  static Packing packing(const Pass& pass) { return Base::packing(pass.problem); }
  static std::shared_ptr<const Buffer> frozen(const Pass&, const Plan&) { return nullptr; }
  static int64_t weights_size(const Plan& plan) { return plan.to_source_size; }
  static int64_t team_size(const Pass& pass, const Plan& plan) {
    return plan.gate_sums + plan.arena_size +
           (pass.wants_weights()
                ? plan.gradients_size + plan.partition.members * gathering_size(plan)
                : 0);
  }

  Backward(const Pass& pass, const Plan& plan, int64_t thread, const Scratch<T>& scratch,
           std::span<Arrivals> arrivals)
      : Base(plan, thread, arrivals),
        pass_(pass),
        scratch_(scratch),
        weights_(scratch.weights(team_)),
        arena_(scratch.of_team(team_)),
        d_arena_(arena_ + plan.gate_sums),
        d_weights_(d_arena_ + plan.arena_size),
        gathering_(plan.gradients_size + member_ * gathering_size(plan)) {}

  void run() {
    this->end_h_with_ones(arena_);
    prepare_weights();
    if (scratch_.packers > 1) this->meet_all();
    for (const Block& block : plan_.partition.blocks) {
      if (block.team == team_) run_block(block);
    }
    this->meet_all();
    if (pass_.wants_weights()) unpack_weight_gradients();
  }

 private:
  const Pass& pass_;
  const Scratch<T>& scratch_;
  T* const weights_;
  T* const arena_;  // without the gate sums, of which only the gradients are needed
  T* const d_arena_;
  T* const d_weights_;
  const int64_t gathering_;  // this member's room for outer products, as an offset from those

  static int64_t gathering_size(const Plan& plan) {
    int64_t size = 0;
    for (const BandPlan& band : plan.bands) {
      const int64_t links = band.most_firings * plan.partition.block_rows;
      for (const Term& term : band.terms)
        size = std::max(size, room_to_gather<T>(term.depth, links));
    }
    return size;
  }

  bool wants_source(const Term& term) const { return term.source != kInput || pass_.d_input; }

  template <class Use>
  static void with_format(const Term& term, Use use) {
    if constexpr (std::is_same_v<T, float> && ForBfloat16::kGroup > 1) {
      if (term.narrow) return use(ForBfloat16{});
    }
    use(Exact<T>{});
  }

  template <class Use>
  static void with_format_and_fold(const Term& term, Use use) {
    with_format(term, [&](auto format) {
      with_fold<T>(term.width, [&](auto fold) { use(format, fold); });
    });
  }

  void prepare_weights() {
    for (const BandPlan& band : plan_.bands) {
      const Range columns = band.slices[member_].columns;
      for (const Term& term : band.terms) {
        if (wants_source(term)) {
          with_weights<T>(problem_.parameters[plan_.direction], band, term,
                          [&](const auto& weights) {
                            with_format_and_fold(term, [&]<class F>(F, auto fold) {
                              weights.template pack_to_source<F, fold>(
                                  plan_.source_share(term, member_), scratch_.packers,
                                  team_ % scratch_.packers, weights_ + term.to_source);
                            });
                          });
        }
        if (pass_.wants_weights()) {
          std::fill_n(d_weights_ + term.gradients + columns.begin * term.depth,
                      round_up(columns.size(), kLanes<T>) * term.depth, 0);
        }
      }
    }
    if (pass_.wants_weights() && (plan_.bands.size() > 1 || plan_.bands[0].band.period > 1)) {
      clear_weight_gradients();
    }
  }

  // For the entries that no term covers.
  void clear_weight_gradients() const {
    const Parameters& all = pass_.d_parameters[plan_.direction];
    for (const View* view : {&all.input, &all.hidden, &all.input_bias, &all.hidden_bias}) {
      const int64_t size = view->shape[0] * (view->rank == 2 ? view->shape[1] : 1);
      const Range part = share(size, plan_.partition.threads(), this->thread_);
      std::fill(view->at(part.begin), view->at(part.end), 0);
    }
  }

  void unpack_weight_gradients() const {
    const int64_t spacing = scratch_.spacing, teams = plan_.partition.teams;
    for (const BandPlan& band : plan_.bands) {
      for (const Term& term : band.terms) {
        with_weights<T>(
            pass_.d_parameters[plan_.direction], band, term, [&](const auto& gradients) {
              gradients.unpack_sum({band.slices[member_].columns, teams, team_},
                                   d_weights_ - team_ * spacing + term.gradients, teams, spacing);
            });
      }
    }
  }

  ArenaRows<T> d_rows(const BandPlan& band, int64_t offset) const {
    return {d_arena_ + offset, band.stride};
  }

  // Between chunks, a band's first slot and its c hold the gradient of the state.
  void run_block(const Block& block) {
    this->enter(block);
    for (const BandPlan& band : plan_.bands) {
      copy(this->state_rows(pass_.d_h_n), d_rows(band, band.h), own_rows_, band.band.segments);
      copy(this->state_rows(pass_.d_c_n), d_rows(band, band.c), own_rows_, band.band.segments);
    }
    for (auto chunk = block.chunks.rbegin(); chunk != block.chunks.rend(); ++chunk) {
      this->enter(*chunk);
      look_ahead(*chunk, chunk + 1 == block.chunks.rend() ? nullptr : &chunk[1]);
      run_chunk();
    }
    this->leave_chunks();
    for (const BandPlan& band : plan_.bands) {
      if (pass_.d_h0)
        copy(d_rows(band, band.h), this->state_rows(pass_.d_h0), own_rows_, band.band.segments);
      if (pass_.d_c0)
        copy(d_rows(band, band.c), this->state_rows(pass_.d_c0), own_rows_, band.band.segments);
    }
  }

  void look_ahead(const Chunk& chunk, const Chunk* next) {
    lookahead_.clear();
    Base::look_ahead(pass_.reserve, plan_.bands[0], chunk);
    if (!next) return;
    for (const BandPlan& band : std::span(plan_.bands).subspan(1)) {
      Base::look_ahead(pass_.reserve, band, *next);
    }
    for (const View* view : {&pass_.d_output, &problem_.input}) Base::look_ahead(*view, *next);
  }

  void run_chunk() {
    if (pass_.wants_weights()) restore_sources();
    for (size_t index = 0; index < plan_.bands.size(); ++index) {
      gather_h_gradients(plan_.bands[index], wiring_.bands[index]);
    }
    for (int64_t step = 0; pass_.d_input && step < chunk_.steps; ++step) {
      clear(this->input_rows(d_arena_, step), own_rows_);
    }
    meet_team();
    for (size_t index = 0; index < plan_.bands.size(); ++index) {
      if (wiring_.bands[index].firings.empty()) continue;
      run_steps(plan_.bands[index], wiring_.bands[index]);
      run_terms(plan_.bands[index], wiring_.bands[index]);
    }
    for (int64_t step = 0; pass_.d_input && step < chunk_.steps; ++step) {
      const ArenaRows<T> from = this->input_rows(d_arena_, step);
      const TensorRows to = this->sequence_rows(pass_.d_input, step);
      plan_.direction == 0 ? copy(from, to, own_rows_, plan_.input_segments())
                           : copy<Mode::kAdd>(from, to, own_rows_, plan_.input_segments());
      this->round_as_if_cast(pass_.d_input, {static_cast<T*>(to.data), to.stride});
    }
  }

  // All that the weights multiplied. The fastest band's own steps restore its firings in time.
  void restore_sources() const {
    this->copy_inputs_in(arena_);
    for (size_t index = 0; index < plan_.bands.size(); ++index) {
      const BandPlan& band = plan_.bands[index];
      const BandWiring& wiring = wiring_.bands[index];
      if (wiring.live) restore_entry(band);
      if (index == 0) continue;
      const auto records = this->records_of(band, wiring, pass_.reserve);
      for (size_t firing = 0; firing < wiring.firings.size(); ++firing) {
        restore_h(band, records(firing), wiring.firings[firing].h, own_rows_);
      }
    }
  }

  // A row enters the chunk with the h of the band's last firing, if that reached it and still
  // shows. Failing that it has its initial state, unless reset has since cleared it.
  void restore_entry(const BandPlan& band) const {
    const int64_t period = band.band.period;
    const int64_t since = plan_.schedule.since_firing(period, chunk_.first_step);
    const auto own = [&](int64_t row) { return std::clamp(row, own_rows_.begin, own_rows_.end); };
    int64_t fired = own_rows_.begin;
    if (since <= chunk_.first_step && (problem_.config.hold || since == 1)) {
      const int64_t position = plan_.schedule.position(chunk_.first_step - since);
      const int64_t firing = plan_.schedule.firings_before(period, position);
      fired = own(problem_.rows(position) - chunk_.first_row);
      restore_h(band, pass_.reserve.as<T>() + band.records.offset(firing, chunk_.first_row), band.h,
                {own_rows_.begin, fired});
    }
    const int64_t initial = problem_.config.hold ? fired : own(chunk_.previous_rows);
    const ArenaRows<T> entry{arena_ + band.h, band.stride};
    clear(entry, {fired, initial});
    copy(this->state_rows(problem_.h0), entry, {initial, own_rows_.end}, band.band.segments);
  }

  void restore_h(const BandPlan& band, const T* records, int64_t slot, Range rows) const {
    const Cell cell = problem_.config.cell;
    const int64_t size = band.band.size, stride = band.records.row_stride;
    put<Mode::kAssign>(arena_ + slot, band.stride, rows, size,
                       [&](int64_t row, int64_t first, int64_t count) CWT_INLINE_LAMBDA {
                         return recorded_h(cell, records + row * stride + first, size, count);
                       });
  }

  // Each slot starts with what the outputs that show it, and the next chunk, send back.
  void gather_h_gradients(const BandPlan& band, const BandWiring& wiring) const {
    for (const Firing& firing : wiring.firings) {
      copy(this->output_rows(pass_.d_output, firing.step), d_rows(band, firing.h), own_rows_,
           band.band.segments);
    }
    const int64_t last = wiring.slots[chunk_.steps];
    if (last == kSilent) {
      clear(d_rows(band, band.c), own_rows_);
    } else if (last != band.h) {
      copy_adjacent<Mode::kAdd>(d_arena_ + band.h, band.stride, d_arena_ + last, band.stride,
                                own_rows_, band.stride);
    }
    if (last != band.h) clear(d_rows(band, band.h), own_rows_);
    for (int64_t step = 0; pass_.d_output && step < chunk_.steps; ++step) {
      const int64_t slot = wiring.slots[step + 1];
      if (slot == kSilent || slot != wiring.slots[step]) continue;
      copy<Mode::kAdd>(this->output_rows(pass_.d_output, step), d_rows(band, slot), own_rows_,
                       band.band.segments);
    }
  }

  void send_to_source(const BandPlan& band, const Term& term, Range range, Range columns,
                      bool backwards = false) {
    const Links forward = wiring_.links(range);
    Links links{forward.sum, forward.source, forward.source, forward.count};
    with_format_and_fold(term, [&]<class F>(F, auto fold) {
      const int64_t words = words_to_source<F, fold>(band);
      if constexpr (F::kGroup > 1) {
        links = this->narrower_
                    .template narrow_sources<F>(d_arena_, links, band.columns, nullptr, words)
                    .narrowed;
      }
      multiply<F, fold>(d_arena_, links, weights_ + term.to_source, words, columns,
                        band.wide_panels, lookahead_, backwards);
    });
  }

  void add_weight_gradients(const Term& term, Links links, Range columns) {
    with_format(term, [&]<class F>(F) {
      if constexpr (F::kGroup > 1) {
        links =
            this->narrower_.template pair_links<F>(arena_, d_arena_, links, term.depth, columns);
      }
      add_outer_products<F>(F::kGroup > 1 ? d_arena_ : arena_, d_arena_, links,
                            d_weights_ + term.gradients, term.depth, columns,
                            d_weights_ + gathering_, lookahead_);
    });
  }

  // The products read a band's columns to the end of a fold.
  static void clear_padding(const CellRows<T>& at, const Slice& slice) {
    if (slice.columns.size() % kNarrowFold<T> == 0) return;
    T* last = at.sums + slice.columns.size() / kLanes<T> * kLanes<T>;
    for (int64_t row = 0; row < at.rows; ++row) {
      store(last + row * at.sums_stride, Vector<T>{});
      store(last + row * at.sums_stride + at.own_sums, Vector<T>{});
    }
  }

  void run_steps(const BandPlan& band, const BandWiring& wiring) {
    const auto records = this->records_of(band, wiring, pass_.reserve);
    for (int64_t index = std::ssize(wiring.firings) - 1; index >= 0; --index) {
      const Firing& firing = wiring.firings[index];
      for (const Slice& slice : this->stepped_slices(band)) {
        const CellRows<T> at = this->cell_rows(d_arena_, records(index), band, slice, firing);
        T* const outputs = arena_ + firing.h + slice.units.begin;
        clear_padding(at, slice);
        if (problem_.config.cell == Cell::kGru) {
          gru_backward(at, outputs);
        } else if (problem_.config.cell != Cell::kLstm) {
          elman_backward(problem_.config.cell, at, outputs);
        } else if (remembers(firing)) {
          lstm_backward<T, true>(at, outputs);
        } else {
          lstm_backward<T, false>(at, outputs);
        }
      }
      if (!remembers(firing)) continue;
      if (band.shares_steps) meet_team();
      for (const Slice& slice : this->stepped_slices(band)) {
        send_to_source(band, band.terms.back(), firing.own, slice.units, index % 2);
      }
    }
    meet_team();
  }

  // Links come a whole slot of rows at a time.
  void pass_to_partial_sums(const BandPlan& band, const Links& links, Range columns) const {
    T* const first = d_arena_ + columns.begin;
    for (int64_t link = 0; link < links.count; link += chunk_.rows) {
      if (links.addend[link] == kZeroRow || links.addend[link] == links.sum[link]) continue;
      copy_adjacent<Mode::kAdd>(first + links.sum[link], band.gate_stride,
                                first + links.addend[link], band.gate_stride, {0, chunk_.rows},
                                round_up(columns.size(), kLanes<T>));
    }
  }

  void run_terms(const BandPlan& band, const BandWiring& wiring) {
    const Range columns = band.slices[member_].columns;
    for (int64_t row = wiring.partial_sums.begin; row < wiring.partial_sums.end;
         row += band.gate_stride) {
      std::fill_n(d_arena_ + row + columns.begin, round_up(columns.size(), kLanes<T>), 0);
    }
    for (int64_t index = std::ssize(band.terms) - 1; index >= 0; --index) {
      const Term& term = band.terms[index];
      const Links links = wiring_.links(wiring.terms[index]);
      if (links.count == 0) continue;
      if (pass_.wants_weights()) add_weight_gradients(term, links, columns);
      if (problem_.config.hold) pass_to_partial_sums(band, links, columns);
    }
    meet_team();
    for (size_t index = 0; index + band.recurrent < band.terms.size(); ++index) {
      const Term& term = band.terms[index];
      if (wants_source(term)) {
        send_to_source(band, term, wiring.terms[index], plan_.source_share(term, member_));
      }
    }
    meet_team();
  }
};

}  // namespace cwt::cpu::CWT_ISA
