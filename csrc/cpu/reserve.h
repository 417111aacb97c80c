// What forward saves for backward: one record for each firing of each row of each band.
// A record holds the activated value (tanh of c, or the other cells' h). An LSTM's goes on with i,
// g and o, then f and the previous c if the band has a forget gate; a GRU's with r, z, n and what h
// added to n. It is all that backward needs, so the caller may edit the output. The layout is the
// same for any threads and vectors.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cpu/share.h"

namespace cwt::cpu {

// The order of a band's gate columns and of a record after its first field, with the optional ones
// last.
enum Field { kInputGate, kCandidate, kOutputGate, kForgetGate, kPreviousCell };
enum GruField { kResetGate, kUpdateGate, kNewGate, kNewFromH };

// Under reset, a slow band's forget gate can only ever act on a given initial state.
inline int64_t live_gates(const LayerConfig& config, const Band& band, bool has_state) {
  if (config.cell != Cell::kLstm) return config.gates();
  return keeps_state(band.period, config.hold) || has_state ? 4 : 3;
}

inline int64_t record_width(const LayerConfig& config, const Band& band, bool has_state) {
  if (config.cell == Cell::kGru) return 5 * band.size;
  const int64_t gates = live_gates(config, band, has_state);
  return (gates == 4 ? 6 : gates == 3 ? 4 : 1) * band.size;
}

// One direction's room for a band: enough for any clock and any lengths of packed rows.
inline int64_t band_reserve_size(const Problem& problem, const Band& band) {
  const int64_t records = (problem.total_rows - problem.batch) / band.period + problem.batch;
  return records * record_width(problem.config, band, problem.h0.given);
}

inline int64_t reserve_size(const Problem& problem) {
  int64_t size = 0;
  for (const Band& band : problem.config.bands) size += band_reserve_size(problem, band);
  return size * problem.directions;
}

// Finds one band's records. They lie row after row, each with all its firings, or the processor's
// prefetching would carry one team into the next one's records on every step. Packed rows have no
// even spacing that way, so theirs lie firing after firing.
class Records {
 public:
  int64_t width, row_stride;
  Range spare;  // the end of the band's room, which this call's firings do not reach

  Records(const Problem& problem, const Band& band, int64_t start)
      : width(record_width(problem.config, band, problem.h0.given)), start_(start) {
    const Schedule schedule = problem.schedule(0);
    const int64_t firings = schedule.firings(band.period);
    row_stride = problem.packed() ? width : firings * width;
    int64_t records = problem.packed() ? 0 : firings * problem.batch;
    for (int64_t position = schedule.wait(band.period, 0);
         problem.packed() && position < problem.steps; position += band.period) {
      first_records_.push_back(records);
      records += problem.rows(position);
    }
    spare = {start + records * width, start + band_reserve_size(problem, band)};
  }

  // `firing` counts in order of position, in either direction.
  int64_t offset(int64_t firing, int64_t row) const {
    const int64_t first = first_records_.empty() ? firing : first_records_[firing];
    return start_ + first * width + row * row_stride;
  }

 private:
  int64_t start_;
  std::vector<int64_t> first_records_;
};

}  // namespace cwt::cpu
