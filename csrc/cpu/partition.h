// How a call's work is divided among threads and cut into pieces that stay in cache.
//
// Threads form teams. Teams take separate rows of the batch and never wait for one another.
// The members of a team share its rows and take separate units, for batches too small to divide.
// A team takes its rows a block at a time, and a block through time a chunk at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cpu/precision.h"
#include "cpu/share.h"

namespace cwt::cpu {

// Consecutive steps that the same rows of a block reach.
struct Chunk {
  int64_t first_step, steps;
  int64_t first_row, rows;
  int64_t previous_rows;  // of the block's chunk before; any rows past these start here
};

struct Block {
  int64_t team;
  Range rows;
  std::vector<Chunk> chunks;
};

struct Partition {
  int64_t teams = 1, members = 1;
  int64_t block_rows = 1, chunk_steps = 1;  // the largest
  bool repays_a_thread;                     // whether there is enough work to wake one for
  std::vector<Block> blocks;

  Partition(const Problem& problem, const Schedule& schedule, int64_t threads, Packing packing);

  int64_t threads() const { return teams * members; }

  // Whether a band's step is long enough for its members to gain by meeting after each.
  bool shares_steps(const LayerConfig& config, const Band& band) const;

 private:
  Packing packing_;
};

}  // namespace cwt::cpu
