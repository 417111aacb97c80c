#include "cpu/partition.h"

namespace cwt::cpu {
namespace {

// Work is counted in vector multiply-adds, about 7,000 to the microsecond.
constexpr int64_t kWorkPerThread = 60'000;  // repays waking a thread
constexpr int64_t kWorkPerMeeting = 6'000;  // repays meeting the team on every step
constexpr int64_t kCellWork = 15;           // the gate maths of one vector of sums
constexpr int64_t kWideInput = 512;         // repays sending input products between cores
constexpr int64_t kCachedWeights = 8'192;   // vectors that L2 holds with room to spare
constexpr int64_t kChunkStepUnit = 8;       // lets held terms of periods up to 8 be fully reused

struct Blocking {
  int64_t block_rows;
  int64_t chunk_rows;  // steps × rows, which is the depth of the weight-gradient products
};

// Small pieces leave room in L2 for weights that fit. Weights that do not must meet many rows
// each time that they are fetched.
constexpr Blocking kAroundCachedWeights{24, 128};
constexpr Blocking kAroundLargeWeights{36, 256};

// The vectors of weights between `width` values and a band's gates.
int64_t weight_vectors(const LayerConfig& config, const Band& band, int64_t width,
                       Packing packing) {
  const int64_t columns = config.gates() * band.size;
  const int64_t group = repays_narrowing(width, columns) ? packing.group : 1;
  return ceil_div(width, group) * ceil_div(columns, packing.lanes);
}

int64_t own_weights(const LayerConfig& config, const Band& band, Packing packing) {
  return keeps_state(band.period, config.hold) ? weight_vectors(config, band, band.size, packing)
                                               : 0;
}

// A lone row is limited by loading the weights, and takes as long as two.
int64_t serial_work(int64_t weights, int64_t rows) { return weights * std::max<int64_t>(rows, 2); }

// Each team fetches all the weights and sums its own copy of their gradients, so the larger they
// are, the more rows a team needs. Members divide the weights instead.
int64_t fewest_rows(int64_t weights) {
  return weights <= kCachedWeights ? 1 : std::min<int64_t>(2 * weights / kCachedWeights, 32);
}

// The mean work of one step of one row.
double step_work(const Problem& problem, Packing packing) {
  double work = 0, faster_vectors = 0;
  for (const Band& band : problem.config.bands) {
    const double vectors = ceil_div(problem.config.gates() * band.size, packing.lanes);
    work +=
        (own_weights(problem.config, band, packing) + faster_vectors * band.size +
         weight_vectors(problem.config, band, problem.input_size, packing) + vectors * kCellWork) /
        band.period;
    faster_vectors += vectors;
  }
  return work;
}

// Gives each team about as many steps. Packed rows come longest first.
std::vector<int64_t> team_boundaries(const Problem& problem, int64_t teams) {
  std::vector<int64_t> boundaries{0};
  int64_t row = 0, taken = 0, length = problem.steps;
  for (int64_t team = 0; team < teams; ++team) {
    const int64_t target = share(problem.total_rows, teams, team).end;
    if (!problem.packed()) row = share(problem.batch, teams, team).end;
    while (problem.packed() && taken < target) {
      while (problem.rows(length - 1) <= row) --length;
      taken += length;
      ++row;
    }
    boundaries.push_back(row);
  }
  return boundaries;
}

// A held band's term is summed afresh in each chunk and after each firing, so chunks end on the
// firings of the slowest band that fires in every one. This is its period, or 1.
int64_t period_to_end_on(const LayerConfig& config, int64_t chunk_steps) {
  int64_t period = 1;
  for (const Band& band : config.bands) {
    if (config.hold && band.period <= chunk_steps) period = band.period;
  }
  return period;
}

std::vector<Chunk> cut_chunks(const Problem& problem, const Schedule& schedule, Range rows,
                              int64_t chunk_steps) {
  const int64_t period = period_to_end_on(problem.config, chunk_steps);
  const auto rows_at = [&](int64_t step) {
    return std::clamp(problem.rows(schedule.position(step)), rows.begin, rows.end) - rows.begin;
  };
  std::vector<Chunk> chunks;
  for (int64_t step = 0, previous_rows = 0; step < problem.steps;) {
    const int64_t count = rows_at(step), end = step + chunk_steps;
    const int64_t most =
        (end < problem.steps ? end + 1 - schedule.since_firing(period, end) : problem.steps) - step;
    int64_t steps = problem.packed() ? 1 : most;
    while (steps < most && rows_at(step + steps) == count) ++steps;
    if (count > 0) chunks.push_back({step, steps, rows.begin, count, previous_rows});
    previous_rows = count;
    step += steps;
  }
  return chunks;
}

}  // namespace

Partition::Partition(const Problem& problem, const Schedule& schedule, int64_t threads,
                     Packing packing)
    : packing_(packing) {
  // Packing reads every weight, which costs about as much as a few rows.
  const double work = step_work(problem, packing) * (problem.total_rows + 4);
  repays_a_thread = work >= kWorkPerThread;
  threads = std::clamp<double>(work / kWorkPerThread, 1, threads);
  int64_t weights = 0, vectors = 1;
  for (const Band& band : problem.config.bands) {
    weights = std::max(weights, own_weights(problem.config, band, packing));
    vectors = std::max(vectors, ceil_div(band.size, packing.lanes));
  }
  const int64_t largest =
      std::max(weights, problem.input_size * problem.config.gates() * vectors / packing.group);
  const Blocking& blocking = largest > kCachedWeights ? kAroundLargeWeights : kAroundCachedWeights;

  // As many teams as there are rows for, unless fewer and larger ones use more of the threads.
  const int64_t most_teams = std::clamp<int64_t>(problem.batch / fewest_rows(weights), 1, threads);
  for (int64_t count = most_teams, used = 0; count > most_teams / 2; --count) {
    const int64_t worth_sharing =
        problem.input_size >= kWideInput
            ? vectors
            : serial_work(weights, problem.batch / count) / kWorkPerMeeting;
    const int64_t size = std::clamp<int64_t>(std::min(worth_sharing, vectors), 1, threads / count);
    if (count * size <= used) continue;
    teams = count;
    members = size;
    used = count * size;
  }

  const std::vector<int64_t> boundaries = team_boundaries(problem, teams);
  for (int64_t team = 0; team < teams; ++team) {
    const int64_t first = boundaries[team], rows = boundaries[team + 1] - first;
    const int64_t count = ceil_div(rows, blocking.block_rows);
    for (int64_t block = 0; block < count; ++block) {
      const Range part = share(rows, count, block);
      blocks.push_back({team, {first + part.begin, first + part.end}, {}});
      block_rows = std::max(block_rows, part.size());
    }
  }
  chunk_steps = round_up(ceil_div(blocking.chunk_rows, block_rows), kChunkStepUnit);
  chunk_steps = round_up(chunk_steps, period_to_end_on(problem.config, chunk_steps));
  chunk_steps = std::min(chunk_steps, problem.steps);
  for (Block& block : blocks) block.chunks = cut_chunks(problem, schedule, block.rows, chunk_steps);
}

bool Partition::shares_steps(const LayerConfig& config, const Band& band) const {
  const int64_t work = serial_work(own_weights(config, band, packing_), block_rows);
  return work == 0 || work >= kWorkPerMeeting * members;
}

}  // namespace cwt::cpu
