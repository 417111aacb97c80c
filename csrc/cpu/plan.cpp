#include "cpu/plan.h"

#include <numeric>

namespace cwt::cpu {
namespace {

constexpr int64_t kLstmGateOf[] = {0, 2, 3, 1};  // by Field

int64_t line_elements(Dtype dtype) { return kCacheLine / (dtype == Dtype::kFloat64 ? 8 : 4); }

void list_weight_rows(BandPlan& plan, const LayerConfig& config, int64_t lanes) {
  plan.weight_rows.resize(round_up(plan.columns, lanes));
  int64_t* row = plan.weight_rows.data();
  for (const Slice& slice : plan.slices) {
    for (int64_t gate = 0; gate < plan.gates; ++gate) {
      const int64_t first =
          (config.cell == Cell::kLstm ? kLstmGateOf[gate] : gate) * config.hidden_size;
      for (const Segment& segment : plan.band.segments) {
        const int64_t begin = std::max(segment.offset, slice.units.begin);
        const int64_t count = std::min(segment.offset + segment.size, slice.units.end) - begin;
        if (count <= 0) continue;
        std::iota(row, row + count, first + segment.unit + begin - segment.offset);
        row += count;
      }
    }
  }
  std::fill(row, plan.weight_rows.data() + plan.weight_rows.size(), row[-1]);
}

}  // namespace

Plan::Plan(const Problem& problem, int64_t direction, int64_t threads, Packing packing)
    : problem(problem),
      direction(direction),
      packing(packing),
      schedule(problem.schedule(direction)),
      partition(problem, schedule, threads, packing),
      input_segment_{0, 0, problem.input_size} {
  const LayerConfig& config = problem.config;
  allocate(row_stride(config.gates() * config.hidden_size));  // kZeroRow
  input_stride = row_stride(problem.input_size + problem.bias);
  inputs = allocate(partition.chunk_steps * partition.block_rows * input_stride);

  bands.reserve(config.bands.size());
  int64_t reserve_start = direction * (reserve_size(problem) / problem.directions);
  for (const Band& band : config.bands) {
    add_band(band, reserve_start);
    reserve_start += band_reserve_size(problem, band);
  }

  // Bands run one after another, so they share the room for gate sums.
  int64_t widest = 0;
  for (int64_t reader = 0; reader < std::ssize(bands); ++reader) {
    add_terms(reader);
    widest = std::max(widest, most_sums(reader) * bands[reader].gate_stride);
  }
  gate_sums = allocate(widest * partition.block_rows);
  workspace = allocate(workspace_size * partition.members);
  const int64_t line = line_elements(problem.input.dtype);
  gradients_size = round_up(gradients_size, line);
  to_gates_size = round_up(to_gates_size, line);
  to_source_size = round_up(to_source_size, line);
}

int64_t Plan::allocate(int64_t size) {
  arena_size += size;
  return arena_size - size;
}

// Whole cache lines, and never a multiple of eight, which would crowd a column into few cache sets.
int64_t Plan::row_stride(int64_t width) const {
  const int64_t line = line_elements(problem.input.dtype), lines = ceil_div(width, line);
  return (lines % 8 == 0 ? lines + 1 : lines) * line;
}

void Plan::add_band(const Band& band, int64_t reserve_start) {
  const int64_t gates = live_gates(problem.config, band, problem.h0.given);
  const bool gru = problem.config.cell == Cell::kGru;
  const int64_t own_sums = gru ? row_stride(gates * band.size) : 0;
  const int64_t stride = row_stride(band.size + gru), slot_size = partition.block_rows * stride;
  const int64_t most_firings = ceil_div(partition.chunk_steps, band.period);
  BandPlan& plan = bands.emplace_back(BandPlan{
      .band = band,
      .gates = gates,
      .columns = gates * band.size,
      .stride = stride,
      .gate_stride = row_stride(own_sums + gates * band.size),
      .own_sums = own_sums,
      .h = allocate((most_firings + 1) * slot_size),
      .c = allocate(slot_size),
      .most_firings = most_firings,
      .shares_steps = partition.shares_steps(problem.config, band),
      .wide_panels = (packing.group == 1 || !packing.frozen) && partition.block_rows % 4 == 0,
      .records = Records(problem, band, reserve_start),
  });
  for (int64_t member = 0; member < partition.members; ++member) {
    const Range units = share(band.size, partition.members, member, packing.lanes);
    plan.slices.push_back({units, {gates * units.begin, gates * units.end}});
  }
  list_weight_rows(plan, problem.config, packing.lanes);
}

void Plan::add_terms(int64_t reader) {
  BandPlan& plan = bands[reader];
  const int64_t period = plan.band.period, slowest = std::ssize(bands) - 1;
  if (schedule.firings(period) == 0 && !packing.frozen) return;

  plan.terms.reserve(slowest - reader + 2);
  const auto reaches = [&](int64_t source) {
    return problem.config.hold || problem.h0 ||
           can_fire_consecutively(period, bands[source].band.period);
  };
  if (!problem.config.hold) add_term(plan, kInput);
  for (int64_t source = slowest; source > reader; --source) {
    if (reaches(source)) add_term(plan, source);
  }
  if (problem.config.hold) add_term(plan, kInput);
  plan.recurrent = reaches(reader);
  if (plan.recurrent) add_term(plan, reader);
}

// A term meets at most one row for each firing of its source, or of its reader for the input.
bool Plan::narrows(const Band& reader, int64_t source, int64_t width) const {
  if (packing.has_gains && !packing.frozen) {
    const int64_t period = source == kInput ? reader.period : bands[source].band.period;
    if (problem.total_rows / partition.teams / period < kFewestScaledRows) return false;
  }
  return packing.narrows(width, reader.size * problem.config.gates());
}

void Plan::add_term(BandPlan& plan, int64_t source) {
  const bool input = source == kInput;
  const int64_t width = input ? problem.input_size : bands[source].band.size;
  const int64_t depth = width + (problem.bias && (input || plan.own_sums > 0));
  const int64_t columns = round_up(plan.columns, packing.lanes);
  const bool narrow = narrows(plan.band, source, width);
  const int64_t packed_depth =
      narrow ? depth_with_footer(ceil_div(width, packing.group), packing.block) : depth;
  const int64_t gains = to_gates_size + packed_depth * columns;
  const Term& term = plan.terms.emplace_back(
      Term{source, width, depth, input ? input_segments() : bands[source].band.segments, narrow,
           packed_depth, to_gates_size, gains, to_source_size, gradients_size});
  to_gates_size = gains + (narrow && packing.has_gains ? round_up(width, packing.lanes) : 0);
  to_source_size += columns * round_up(width, packing.lanes);
  gradients_size += depth * columns;
  if (narrow) workspace_size = std::max(workspace_size, workspace_for(plan, term));
}

// Frozen weights need room only for narrowed sources. Otherwise it also takes a strip of weights
// that is being packed, narrowed gradients of the sums, and pairs of both kinds of row.
int64_t Plan::workspace_for(const BandPlan& band, const Term& term) const {
  const int64_t links = band.most_firings * partition.block_rows;
  if (packing.frozen) return links * narrowed_stride(term.packed_depth);
  const int64_t both = narrowed_stride(term.depth) + narrowed_stride(band.columns);
  return std::max(links, packing.lanes) * both;
}

// A sum for each firing, and under hold a partial one whenever a slower band has changed.
int64_t Plan::most_sums(int64_t reader) const {
  const int64_t firings = bands[reader].most_firings;
  int64_t sums = firings, changes = 1;
  for (int64_t source = std::ssize(bands) - 1; problem.config.hold && source > reader; --source) {
    changes += bands[source].most_firings;
    sums += std::min(firings, changes);
  }
  return sums;
}

}  // namespace cwt::cpu
