// When units fire and what they can read: the clockwork rules, for CPU and CUDA.
#pragma once

#include <cstdint>
#include <numeric>

#include "core/portable.h"

namespace cwt {

// The time of one direction of a call. A position indexes the input; a step counts the order of
// visiting, which the reverse direction turns round.
struct Schedule {
  int64_t steps;
  int64_t clock;
  bool reverse;

  CWT_INLINE int64_t position(int64_t step) const { return reverse ? steps - 1 - step : step; }

  CWT_INLINE int64_t firings_before(int64_t period, int64_t position) const {
    return (clock + position) / period - clock / period;
  }

  CWT_INLINE int64_t firings(int64_t period) const { return firings_before(period, steps); }

  // Steps from `step` to the next firing; 0 if it fires on `step`.
  CWT_INLINE int64_t wait(int64_t period, int64_t step) const {
    const int64_t phase = (clock + position(step) + 1) % period;
    return reverse || phase == 0 ? phase : period - phase;
  }

  // Steps from the firing before `step`, which may lie before the call.
  CWT_INLINE int64_t since_firing(int64_t period, int64_t step) const {
    return period - wait(period, step);
  }
};

// Periods with a common factor never fire on consecutive steps, so under reset neither band ever
// sees the other's h.
inline bool can_fire_consecutively(int64_t period, int64_t other_period) {
  return std::gcd(period, other_period) == 1;
}

// Whether a unit's own state can reach its next firing.
CWT_INLINE bool keeps_state(int64_t period, bool hold) { return hold || period == 1; }

}  // namespace cwt
