// How warps share an LSTM band's recurrent product on tensor cores, and where its weights stay.
//
// The weights are the A operand of `mma.sync`, and eight batch rows are its N. A warp computes 32
// outputs at a time, as four runs of eight.
//
// Forward, the runs are the four gates of the warp's eight units, so a thread ends with all it
// needs for one unit of two batch rows. Backward, a block has only its own units' gradients. It
// multiplies those into partial gradients of every unit's h, which their owners add up.
#pragma once

#include "cuda/cublas.h"
#include "cuda/tiling.h"

namespace cwt::cuda {

constexpr int kMmaRows = 8, kWarpUnits = 8, kWarpOutputs = 32;

// A tile is 16 words of the inner dimension: two instructions deep, and for each thread one
// 16-byte load of the B operand and four A fragments.
constexpr int kTileWords = 16, kTileFragments = 4;
constexpr int kFragmentBytes = 16, kTileBytes = kMmaRows * kTileWords * 4;

// A lone block has 128 registers a thread, and a block of a cluster 255. Weights take half.
struct BlockShape {
  int max_units, register_tiles;
};
constexpr int kClusterUnits = 64;  // in each block
constexpr BlockShape kLoneBlock{128, 4}, kClusterBlock{kClusterUnits, 8};
constexpr int kLoneSlices = kWarpOutputs / kWarpUnits;
constexpr int kMaxClusterBlocks = 8;  // what every GPU with clusters can launch

struct MmaTiling {
  int blocks = 0, block_units = 0;
  int depth = 0;  // of a tile, in elements
  // A warp multiplies `round_tiles` in each round. Backward, `slices` warps share each run of
  // outputs in a lone block, and in a cluster a warp may have a second run.
  int round_tiles = 0, rounds = 1, slices = 1;
  int register_tiles = 0;
  // Offsets into shared memory, in bytes. The B operand is first; forward, it has two buffers.
  int partials_start = 0, weights_start = 0, shared_bytes = 0;

  MmaTiling() = default;

  MmaTiling(int units, Dtype dtype, Pass pass, bool cluster) {
    block_units = cluster ? kClusterBlock.max_units : round_up(units, kWarpOutputs);
    register_tiles = (cluster ? kClusterBlock : kLoneBlock).register_tiles;
    blocks = ceil_div(units, block_units);
    depth = kTileWords * 4 / element_bytes(dtype);
    if (pass == Pass::kForward) {
      round_tiles = blocks * block_units / depth;
      partials_start = weights_start = 2 * round_tiles * kTileBytes;
    } else {
      slices = cluster ? 1 : kLoneSlices;
      round_tiles = 4 * block_units / depth / slices;
      rounds = ceil_div(runs(), warps() / slices);
      partials_start = slices * round_tiles * kTileBytes;
      const int buffers = cluster ? 2 : 1;
      weights_start = partials_start + buffers * partial_floats() * static_cast<int>(sizeof(float));
    }
    const int overflow = std::max(tiles() - register_tiles, 0);
    shared_bytes = weights_start + overflow * kTileFragments * threads() * kFragmentBytes;
  }

  CWT_INLINE int warps() const { return block_units / kWarpUnits; }
  CWT_INLINE int threads() const { return warps() * kWarp; }
  CWT_INLINE int tiles() const { return rounds * round_tiles; }
  CWT_INLINE int block_fragments() const { return tiles() * kTileFragments * threads(); }

  // Backward: the runs of 32 units, and what a warp takes.
  CWT_INLINE int runs() const { return blocks * block_units / kWarpOutputs; }
  CWT_INLINE int slice(int warp) const { return warp % slices; }
  CWT_INLINE int run(int warp, int round) const { return warp / slices + round * warps(); }
  CWT_INLINE int partial_floats() const { return blocks * slices * block_units * kMmaRows; }
};

}  // namespace cwt::cuda
