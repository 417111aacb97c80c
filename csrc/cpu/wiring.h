// The clockwork of one chunk, spelled out as lists of rows to multiply. Forward follows the lists
// and backward follows them in reverse, so neither knows the rules, and what is dormant, unwired
// or already summed is simply not listed.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/plan.h"

namespace cwt::cpu {

constexpr int64_t kSilent = -1;  // in place of an offset, for an h that is zero

// Arena offsets such that, for each i: row sum[i] = row addend[i] + weights × row source[i].
struct Links {
  const int64_t *source, *addend, *sum;
  int64_t count;

  Links part(Range range) const {
    return {source + range.begin, addend + range.begin, sum + range.begin, range.size()};
  }
};

struct Firing {
  int64_t step;    // within the chunk
  int64_t sums;    // arena offset of the first row's gate sums,
  int64_t h;       // of the slot that it writes
  int64_t h_prev;  // and of the one before, or kSilent
  Range own;       // its links to the band's previous h; none if that is silent
};

struct BandWiring {
  std::vector<int64_t> slots;  // where h is before each step and after the last, or kSilent
  std::vector<Firing> firings;
  std::vector<Range> terms;  // the links of each of the band's terms
  Range partial_sums;        // arena offsets of the sums that are not a firing's own
  int64_t wait = -1;         // steps before the first firing
  bool live = false;         // whether h may be non-zero on entry
};

class Wiring {
 public:
  std::vector<BandWiring> bands;

  // Takes all the memory that `lay_out` can need, so that no chunk allocates.
  explicit Wiring(const Plan& plan);

  void lay_out(const Chunk& chunk);

  Links links(Range range) const {
    return Links{source_.data(), addend_.data(), sum_.data(), count_}.part(range);
  }

 private:
  const Plan& plan_;
  int64_t steps_ = 0, rows_ = 0, count_ = 0;
  std::vector<int64_t> source_, addend_, sum_;
  std::vector<int64_t> totals_;  // for each firing of a band, where its sum so far is

  bool take_phase(const Chunk& chunk);
  void list_firings(int64_t index);
  void link_band(int64_t reader);
  void link_held(int64_t reader, const Term& term);
  void link_each_firing(int64_t reader, const Term& term);
  void link_rows(int64_t source, int64_t source_stride, int64_t addend, int64_t sum,
                 int64_t stride);
};

}  // namespace cwt::cpu
