// How warps share a band's recurrent product on tensor cores, and where its weights stay.
//
// The weights are the A operand of `mma.sync`, and eight batch rows are its N. A warp computes 32
// outputs at a time, as four runs of eight, over one slice of the inner dimension.
//
// Forward, the runs are the four sums of eight units, so a thread ends with all it needs for one
// unit of two batch rows. Backward, a block has only its own units' gradients. It multiplies those
// into partial gradients of every unit's h, which their owners add up.
#pragma once

#include "cuda/cublas.h"
#include "cuda/tiling.h"

namespace cwt::cuda {

constexpr int kMmaRows = 8, kWarpUnits = 8, kWarpOutputs = 32;

// A tile is 16 words of the inner dimension: two instructions deep, and for each thread one
// 16-byte load of the B operand and four A fragments.
constexpr int kTileWords = 16, kTileFragments = 4;
constexpr int kFragmentBytes = 16, kTileBytes = kMmaRows * kTileWords * 4;

// A band has a block to itself, or is shared by a cluster. Narrow blocks hold more weights
// between them, but leave room for fewer clusters.
enum class Block { kNarrow, kWide, kLone };

constexpr int kMaxMmaUnits = 512;

CWT_INLINE constexpr bool in_cluster(Block block) { return block != Block::kLone; }

CWT_INLINE constexpr int max_units(Block block) {
  return block == Block::kNarrow ? 32 : block == Block::kWide ? 64 : 128;
}

// The batch rows for which a thread runs a unit's cell.
CWT_INLINE constexpr int thread_rows(Block block) { return block == Block::kNarrow ? 1 : 2; }

CWT_INLINE constexpr int max_threads(Block block) {
  return max_units(block) * kMmaRows / thread_rows(block);
}

// Weights take half of the registers.
CWT_INLINE constexpr int register_tiles(Block block) { return in_cluster(block) ? 8 : 4; }

// The warps that share a run of outputs.
CWT_INLINE constexpr int slices(Block block, Pass pass) {
  if (pass == Pass::kForward) return 2 / thread_rows(block);
  return in_cluster(block) ? 1 : kWarpOutputs / kWarpUnits;
}

struct MmaTiling {
  Block block = Block::kLone;
  int blocks = 0, block_units = 0, threads = 0, slices = 1;
  int depth = 0;  // of a tile, in elements
  // A warp multiplies `round_tiles` of the B operand's. Backward, it may take a second run.
  int operand_tiles = 0, round_tiles = 0, rounds = 1;
  // Offsets into shared memory, in bytes. The B operand is first; forward, it has two buffers.
  int partials_start = 0, weights_start = 0, shared_bytes = 0;

  MmaTiling() = default;

  MmaTiling(int units, Dtype dtype, Pass pass, Block block) : block(block) {
    const bool forward = pass == Pass::kForward;
    block_units = in_cluster(block) ? max_units(block) : round_up(units, kWarpOutputs);
    blocks = ceil_div(units, block_units);
    threads = block_units * kMmaRows / thread_rows(block);
    slices = cuda::slices(block, pass);
    depth = kTileWords * 4 / element_bytes(dtype);
    operand_tiles = (forward ? blocks : 4) * block_units / depth;
    round_tiles = ceil_div(operand_tiles, slices);
    rounds = forward ? 1 : ceil_div(runs(), warps() / slices);
    partials_start = (forward ? 2 : 1) * operand_tiles * kTileBytes;
    const int partial_floats =
        forward ? (slices - 1) * 4 * threads : (in_cluster(block) ? 2 : 1) * sent_floats();
    weights_start = partials_start + partial_floats * static_cast<int>(sizeof(float));
    const int overflow = std::max(tiles() - register_tiles(block), 0);
    shared_bytes = weights_start + overflow * kTileFragments * threads * kFragmentBytes;
  }

  CWT_INLINE int warps() const { return threads / kWarp; }
  CWT_INLINE int tiles() const { return rounds * round_tiles; }
  CWT_INLINE int block_fragments() const { return tiles() * kTileFragments * threads; }

  // Backward: the runs of 32 units, and the partial gradients that a block gets for a firing.
  CWT_INLINE int runs() const { return blocks * block_units / kWarpOutputs; }
  CWT_INLINE int sent_floats() const { return blocks * slices * block_units * kMmaRows; }
};

}  // namespace cwt::cuda
