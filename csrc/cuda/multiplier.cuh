// A warp's recurrent weights, and their product with a B operand in shared memory.
#pragma once

#include "cuda/mma.cuh"

namespace cwt::cuda {

template <class Item>
CWT_DEVICE Item* shared_at(int bytes) {
  return reinterpret_cast<Item*>(static_cast<char*>(shared_memory()) + bytes);
}

// A thread's outputs: [run / 2][2 (run % 2) + row], as the instruction leaves them.
struct Sums {
  float values[2][4];

  CWT_DEVICE Quad<float> of_row(int row) const {
    return {{values[0][row], values[0][2 + row], values[1][row], values[1][2 + row]}};
  }
};

// The B operand has a 128-byte line for each 16 bytes of the inner dimension, with a piece for each
// batch row. Even rows come first, and the order within each half avoids bank conflicts.
constexpr int kLineBytes = kMmaRows * kFragmentBytes;

CWT_DEVICE int piece_offset(int row, int line) {
  return line * kLineBytes + (row % 2 * 4 + (row / 2 ^ line % 4)) * kFragmentBytes;
}

template <Dtype kDtype, Block kBlock>
class Multiplier {
 public:
  static constexpr int kElementBytes = kDtype == Dtype::kFloat32 ? 4 : 2;
  static constexpr int kLineElements = kFragmentBytes / kElementBytes;
  static constexpr int kTileElements = kTileWords * 4 / kElementBytes;

  // `fragments` are the block's.
  CWT_DEVICE Multiplier(const MmaTiling& tiling, const Fragment* fragments)
      : threads_(in_cluster(kBlock) ? max_threads(kBlock) : tiling.threads),
        own_piece_(piece_offset(threadIdx.x % kWarp / 4, threadIdx.x % 4)),
        overflow_(shared_at<Fragment>(tiling.weights_start) + threadIdx.x) {
    const Fragment* own = fragments + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kHeld * kTileFragments; ++i) {
      if (i < tiling.tiles() * kTileFragments) held_[i] = own[i * threads_];
    }
    // A thread reads back only what it wrote, so this needs no barrier.
#pragma unroll 1
    for (int tile = kHeld; tile < tiling.tiles(); ++tile) {
      Fragment loaded[kTileFragments];
#pragma unroll
      for (int i = 0; i < kTileFragments; ++i) {
        loaded[i] = own[(tile * kTileFragments + i) * threads_];
      }
#pragma unroll
      for (int i = 0; i < kTileFragments; ++i) overflow(tile, i) = loaded[i];
    }
  }

  // Where the B operand has an element of a batch row, in bytes.
  static CWT_DEVICE int offset(int row, int element) {
    return piece_offset(row, element / kLineElements) + element % kLineElements * kElementBytes;
  }

  // Multiplies `tiles` of the weights from `kFirst` on by as many from the offset `operand`.
  template <int kFirst>
  CWT_DEVICE Sums multiply(int operand, int tiles) const {
    const Fragment* b = shared_at<Fragment>(operand + own_piece_);
    // A cluster's blocks have few warps, and hide the instruction's latency with a second chain.
    Sums chains[in_cluster(kBlock) ? 2 : 1] = {};
    const auto add_tile = [&](const Fragment& words, auto fragment) {
#pragma unroll
      for (int i = 0; i < kTileFragments; ++i) {
        mma<kDtype>(chains[in_cluster(kBlock) ? i / 2 : 0].values[i % 2], fragment(i),
                    words.word[i / 2 * 2], words.word[i / 2 * 2 + 1]);
      }
    };
    constexpr int kInRegisters = kFirst < kHeld ? kHeld - kFirst : 0;
    // Each load is a tile ahead of its use.
    Fragment next = b[0];
    const auto take = [&](int tile) {
      const Fragment words = next;
      if (tile + 1 < tiles) next = b[(tile + 1) * kWarp];
      return words;
    };
    if constexpr (kInRegisters > 0) {
#pragma unroll
      for (int tile = 0; tile < kInRegisters; ++tile) {
        if (tile >= tiles) break;
        add_tile(take(tile), [&](int i) { return held_[(kFirst + tile) * kTileFragments + i]; });
      }
    }
#pragma unroll(in_cluster(kBlock) ? 2 : 1)
    for (int tile = kInRegisters; tile < tiles; ++tile) {
      add_tile(take(tile), [&](int i) { return overflow(kFirst + tile, i); });
    }
    if constexpr (in_cluster(kBlock)) {
#pragma unroll
      for (int i = 0; i < 8; ++i) chains[0].values[i / 4][i % 4] += chains[1].values[i / 4][i % 4];
    }
    return chains[0];
  }

 private:
  static constexpr int kHeld = register_tiles(kBlock);

  const int threads_, own_piece_;
  Fragment* const overflow_;
  Fragment held_[kHeld * kTileFragments] = {};

  CWT_DEVICE Fragment& overflow(int tile, int fragment) const {
    return overflow_[((tile - kHeld) * kTileFragments + fragment) * threads_];
  }
};

}  // namespace cwt::cuda
