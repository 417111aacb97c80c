// Where everything lives during one direction of a call.
//
// Each team has an arena, which holds a chunk as rows of values:
//   a row of zeros | the inputs, with a 1 for the bias | each band's h and c | gate sums |
//   each member's workspace for narrowed operands
// A band's h has a slot of rows for its state on entering the chunk, then one for each firing.
// A GRU's h ends with a 1 too, for a bias of its own.
// Backward has a second arena, with each value's gradient at the same offset.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/problem.h"
#include "cpu/partition.h"
#include "cpu/precision.h"
#include "cpu/reserve.h"

namespace cwt::cpu {

constexpr int64_t kInput = -1;   // the source of a term that reads the input
constexpr int64_t kZeroRow = 0;  // an offset in the arena

// One block of weights: what a source adds to a band's gates.
struct Term {
  int64_t source;                     // a band, or kInput
  int64_t width;                      // of the source, without the bias
  int64_t depth;                      // the same, with it
  std::span<const Segment> segments;  // the source's columns in the weight matrix
  bool narrow;                        // whether its products are in the Packing's narrow format
  int64_t packed_depth;               // the rows of a panel that leads to the gates
  int64_t to_gates;                   // offset of those panels,
  int64_t gains;                      // of their gains, if they have any,
  int64_t to_source;                  // of the panels that lead back,
  int64_t gradients;                  // and of the gradients
};

// A narrowed row has a cache line before it, for its header. An odd number spreads over the cache.
constexpr int64_t narrowed_stride(int64_t words) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  return ((ceil_div(words, kLine) + 1) | 1) * kLine;
}

// A member's part of a band. Its columns hold each gate's units in turn, without padding.
struct Slice {
  Range units, columns;
};

struct BandPlan {
  const Band& band;
  int64_t gates, columns;
  int64_t stride, gate_stride;  // between rows of h or c, and of gate sums
  int64_t own_sums;  // where in a row of gate sums the band's own term goes; 0 adds it to the rest
  int64_t h, c;      // offsets in the arena
  int64_t most_firings;  // in a chunk
  bool shares_steps;
  bool wide_panels;  // whether a step's rows suit a tile of four
  Records records;
  std::vector<Slice> slices = {};
  std::vector<int64_t> weight_rows = {};  // for each column; padding repeats the last

  // In the order of summing: held slower bands, slowest first; the input; slower bands that reset;
  // and last the band itself, if it can read itself.
  std::vector<Term> terms = {};
  bool recurrent = false;
};

class Plan {
 public:
  const Problem& problem;
  const int64_t direction;
  const Packing packing;
  const Schedule schedule;
  const Partition partition;
  std::vector<BandPlan> bands;
  int64_t inputs = 0, input_stride = 0, gate_sums = 0, arena_size = 0;
  int64_t to_gates_size = 0, to_source_size = 0, gradients_size = 0;
  int64_t workspace = 0, workspace_size = 0;

  Plan(const Problem& problem, int64_t direction, int64_t threads, Packing packing);
  Plan(const Plan&) = delete;

  std::span<const Segment> input_segments() const { return {&input_segment_, 1}; }

  int64_t most_links() const { return partition.chunk_steps * partition.block_rows; }

  template <class T>
  T* gains(const Term& term, T* weights) const {
    return packing.has_gains ? weights + term.gains : nullptr;
  }

  int64_t slot(const BandPlan& band, int64_t index) const {
    return band.h + index * partition.block_rows * band.stride;
  }

  // The columns of a term's source that a member differentiates.
  Range source_share(const Term& term, int64_t member) const {
    return share(term.width, partition.members, member, packing.lanes);
  }

 private:
  const Segment input_segment_;

  int64_t allocate(int64_t size);
  int64_t row_stride(int64_t width) const;
  void add_band(const Band& band, int64_t reserve_start);
  void add_terms(int64_t reader);
  bool narrows(const Band& reader, int64_t source, int64_t width) const;
  void add_term(BandPlan& plan, int64_t source);
  int64_t workspace_for(const BandPlan& band, const Term& term) const;
  int64_t most_sums(int64_t reader) const;
};

}  // namespace cwt::cpu
