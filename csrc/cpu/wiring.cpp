#include "cpu/wiring.h"

namespace cwt::cpu {

Wiring::Wiring(const Plan& plan) : bands(plan.bands.size()), plan_(plan) {
  int64_t links = 0;
  for (size_t index = 0; index < bands.size(); ++index) {
    const BandPlan& band = plan.bands[index];
    bands[index].slots.resize(plan.partition.chunk_steps + 1);
    bands[index].firings.reserve(band.most_firings);
    bands[index].terms.resize(band.terms.size());
    links += std::ssize(band.terms) * band.most_firings * plan.partition.block_rows;
  }
  source_.resize(links);
  addend_.resize(links);
  sum_.resize(links);
  totals_.resize(plan.partition.chunk_steps);
}

void Wiring::lay_out(const Chunk& chunk) {
  if (!take_phase(chunk)) return;
  count_ = 0;
  for (int64_t index = 0; index < std::ssize(bands); ++index) list_firings(index);
  for (int64_t reader = 0; reader < std::ssize(bands); ++reader) link_band(reader);
}

// Notes all that the lists depend on, and says whether any of it differs from the last chunk's.
bool Wiring::take_phase(const Chunk& chunk) {
  bool changed = chunk.steps != steps_ || chunk.rows != rows_;
  steps_ = chunk.steps;
  rows_ = chunk.rows;
  // A GRU's own term has a bias, and so counts even when h is zero.
  const bool reads_initial_state = (plan_.problem.h0 || plan_.problem.config.cell == Cell::kGru) &&
                                   chunk.rows > chunk.previous_rows;
  for (size_t index = 0; index < bands.size(); ++index) {
    const int64_t period = plan_.bands[index].band.period;
    const int64_t wait = std::min(plan_.schedule.wait(period, chunk.first_step), steps_);
    const bool carried =
        chunk.previous_rows > 0 && (keeps_state(period, plan_.problem.config.hold) ||
                                    plan_.schedule.wait(period, chunk.first_step - 1) == 0);
    const bool live = carried || reads_initial_state;
    changed = changed || wait != bands[index].wait || live != bands[index].live;
    bands[index].wait = wait;
    bands[index].live = live;
  }
  return changed;
}

void Wiring::list_firings(int64_t index) {
  const BandPlan& band = plan_.bands[index];
  BandWiring& wiring = bands[index];
  wiring.firings.clear();
  wiring.slots[0] = wiring.live ? band.h : kSilent;
  int64_t sums = plan_.gate_sums;
  for (int64_t step = 0, next = wiring.wait; step < steps_; ++step) {
    if (step != next) {
      wiring.slots[step + 1] = plan_.problem.config.hold ? wiring.slots[step] : kSilent;
      continue;
    }
    wiring.slots[step + 1] = plan_.slot(band, std::ssize(wiring.firings) + 1);
    wiring.firings.push_back({step, sums, wiring.slots[step + 1], wiring.slots[step], {}});
    sums += rows_ * band.gate_stride;
    next += band.band.period;
  }
  wiring.partial_sums = {sums, sums};
}

void Wiring::link_band(int64_t reader) {
  std::fill_n(totals_.begin(), bands[reader].firings.size(), kZeroRow);
  const std::vector<Term>& terms = plan_.bands[reader].terms;
  for (size_t index = 0; index < terms.size(); ++index) {
    const int64_t begin = count_;
    if (plan_.problem.config.hold && terms[index].source > reader) {
      link_held(reader, terms[index]);
    } else {
      link_each_firing(reader, terms[index]);
    }
    bands[reader].terms[index] = {begin, count_};
  }
}

// Firings share a partial sum for as long as this source and all slower ones stay the same.
void Wiring::link_held(int64_t reader, const Term& term) {
  BandWiring& wiring = bands[reader];
  const int64_t stride = plan_.bands[reader].gate_stride;
  int64_t last_source = kSilent, last_addend = kZeroRow, sum = kZeroRow;
  for (size_t firing = 0; firing < wiring.firings.size(); ++firing) {
    const int64_t source = bands[term.source].slots[wiring.firings[firing].step];
    if (source == kSilent) continue;
    if (source != last_source || totals_[firing] != last_addend) {
      last_source = source;
      last_addend = totals_[firing];
      sum = wiring.partial_sums.end;
      wiring.partial_sums.end += rows_ * stride;
      link_rows(source, plan_.bands[term.source].stride, last_addend, sum, stride);
    }
    totals_[firing] = sum;
  }
}

void Wiring::link_each_firing(int64_t reader, const Term& term) {
  const bool input = term.source == kInput;
  const int64_t source_stride = input ? plan_.input_stride : plan_.bands[term.source].stride;
  const int64_t apart = term.source == reader ? plan_.bands[reader].own_sums : 0;
  int64_t* total = totals_.data();
  for (Firing& firing : bands[reader].firings) {
    const int64_t begin = count_;
    const int64_t source =
        input ? plan_.inputs + firing.step * plan_.partition.block_rows * source_stride
              : bands[term.source].slots[firing.step];
    if (source != kSilent) {
      link_rows(source, source_stride, apart ? kZeroRow : *total, firing.sums + apart,
                plan_.bands[reader].gate_stride);
      *total = firing.sums;
    }
    if (term.source == reader) firing.own = {begin, count_};
    ++total;
  }
}

void Wiring::link_rows(int64_t source, int64_t source_stride, int64_t addend, int64_t sum,
                       int64_t stride) {
  const int64_t addend_stride = addend == kZeroRow ? 0 : stride, first = count_, rows = rows_;
  for (int64_t row = 0; row < rows; ++row) {
    source_[first + row] = source + row * source_stride;
    addend_[first + row] = addend + row * addend_stride;
    sum_[first + row] = sum + row * stride;
  }
  count_ += rows;
}

}  // namespace cwt::cpu
