// An LSTM's time loop on tensor cores, in one block or in a cluster; see mma_tiling.h.
//
// A block may write to another's shared memory only while that block runs, so a cluster meets
// before the first such write and after the last. Arriving waits for earlier stores to complete,
// so those to global memory go just after it where they can.
#include "cuda/mma.cuh"
#include "cuda/time_loop.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
// Kernels with clusters are left empty for these GPUs, but their text must still compile.
#define __cluster_barrier_arrive() ((void)0)
#define __cluster_barrier_wait() ((void)0)
#define __cluster_map_shared_rank(pointer, rank) (pointer)
#pragma nv_diag_suppress declared_but_not_referenced  // before 8.0, all of them are empty
#endif

namespace cwt::cuda {
namespace {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;
#endif

template <bool kCluster>
constexpr bool kCompiled = kArchitecture >= (kCluster ? 90 : 80);

template <bool kCluster>
constexpr int kThreads = (kCluster ? kClusterBlock : kLoneBlock).max_units / kWarpUnits * kWarp;

template <bool kCluster>
constexpr int kRegisterTiles = (kCluster ? kClusterBlock : kLoneBlock).register_tiles;

struct alignas(8) Pair {
  float of_row[2];
};

// A thread's outputs: [run / 2][2 (run % 2) + row], as the instruction leaves them.
struct Sums {
  float values[2][4];

  CWT_DEVICE float& at(int run, int row) { return values[run / 2][run % 2 * 2 + row]; }
};

template <class Item>
CWT_DEVICE Item* shared_at(int bytes) {
  return reinterpret_cast<Item*>(static_cast<char*>(shared_memory()) + bytes);
}

// The unit, and the two batch rows, that a thread runs the cell for.
template <bool kCluster>
struct WarpSeat {
  int lane, warp, block, first_row;  // the first row is the block's
  int block_unit, unit, block_row, row;
  int firings[2];
  bool taken[2];

  CWT_DEVICE explicit WarpSeat(const Loop<float>& loop) {
    const MmaTiling& tiling = loop.bands[0].mma;
    lane = threadIdx.x % kWarp;
    warp = threadIdx.x / kWarp;
    block = kCluster ? blockIdx.x % tiling.blocks : 0;
    first_row = (kCluster ? blockIdx.x / tiling.blocks : blockIdx.x) * kMmaRows;
    block_unit = warp * kWarpUnits + lane / 4;
    unit = block * tiling.block_units + block_unit;
    block_row = lane % 4 * 2;
    row = first_row + block_row;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      taken[i] = unit < loop.bands[0].units && row + i < loop.layout.batch;
      firings[i] = taken[i] ? loop.firings(row + i) : 0;
    }
  }
};

// Gives a thread's buffer row for one firing after another. A cluster's barrier empties the L1
// cache, so the table of rows is read a firing early.
class RowCursor {
 public:
  CWT_DEVICE RowCursor(const Loop<float>& loop, int firing, int firings) : loop_(loop) {
    look_up(firing, firings);
  }

  CWT_DEVICE int take(int row, int next_firing, int firings) {
    const int taken = first_row_ + row;
    look_up(next_firing, firings);
    return taken;
  }

 private:
  const Loop<float>& loop_;
  int first_row_ = 0;

  CWT_DEVICE void look_up(int firing, int firings) {
    if (among(firing, firings)) first_row_ = loop_.buffer_row(firing, 0);
  }
};

// A warp's weights, and their product with a B operand in shared memory.
template <Dtype kDtype, bool kCluster>
class Multiplier {
 public:
  static constexpr int kElementBytes = kDtype == Dtype::kFloat32 ? 4 : 2;

  CWT_DEVICE Multiplier(const Loop<float>& loop, int block) : tiling_(loop.bands[0].mma) {
    const char* start = reinterpret_cast<const char*>(loop.layout.scratch);
    const Fragment* own =
        reinterpret_cast<const Fragment*>(start + loop.band().fragments * kElementBytes) +
        block * tiling_.block_fragments() + threadIdx.x;
    // A thread reads back only what it wrote, so this needs no barrier.
#pragma unroll 4
    for (int i = kHeld * kTileFragments; i < tiling_.tiles() * kTileFragments; ++i) {
      overflow(i) = own[i * blockDim.x];
    }
#pragma unroll
    for (int i = 0; i < kHeld * kTileFragments; ++i) {
      if (i < tiling_.tiles() * kTileFragments) held_[i] = own[i * blockDim.x];
    }
  }

  // Where the B operand has an element of a batch row, in bytes.
  static CWT_DEVICE int offset(int row, int element) {
    constexpr int kDepth = kTileWords * 4 / kElementBytes;
    return element / kDepth * kTileBytes + (row * kDepth + element % kDepth) * kElementBytes;
  }

  // Adds to `sums`. `operand` is the offset of the round's first tile.
  template <bool kFirstRound>
  CWT_DEVICE void multiply(int operand, int round, Sums& sums) const {
    const Fragment* b = shared_at<Fragment>(operand) + threadIdx.x % kWarp;
    // A cluster's blocks have few warps, and hide the instruction's latency with a second chain.
    Sums second = {};
    const auto add_tile = [&](int tile, auto fragment) {
      const Fragment words = b[tile * kWarp];
#pragma unroll
      for (int i = 0; i < kTileFragments; ++i) {
        Sums& chain = kCluster && i / 2 ? second : sums;
        mma<kDtype>(chain.values[i % 2], fragment(i), words.word[i / 2 * 2],
                    words.word[i / 2 * 2 + 1]);
      }
    };
    if constexpr (kFirstRound) {
#pragma unroll
      for (int tile = 0; tile < kHeld; ++tile) {
        if (tile >= tiling_.round_tiles) break;
        add_tile(tile, [&](int i) { return held_[tile * kTileFragments + i]; });
      }
    }
#pragma unroll 1
    for (int tile = kFirstRound ? kHeld : 0; tile < tiling_.round_tiles; ++tile) {
      const int first = (round * tiling_.round_tiles + tile) * kTileFragments;
      add_tile(tile, [&](int i) { return overflow(first + i); });
    }
    if constexpr (kCluster) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.values[i / 4][i % 4] += second.values[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kHeld = kRegisterTiles<kCluster>;

  const MmaTiling& tiling_;
  Fragment held_[kHeld * kTileFragments] = {};

  CWT_DEVICE Fragment& overflow(int fragment) const {
    const int index = (fragment - kHeld * kTileFragments) * blockDim.x + threadIdx.x;
    return shared_at<Fragment>(tiling_.weights_start)[index];
  }
};

// Puts a thread's h into a B operand of every block. Each warp forwards its own in 16-byte pieces.
template <Dtype kDtype, bool kCluster>
CWT_DEVICE void broadcast(const WarpSeat<kCluster>& seat, int blocks, int buffer,
                          const float (&h)[2]) {
  using Weights = Multiplier<kDtype, kCluster>;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int offset = buffer + Weights::offset(seat.block_row + i, seat.unit);
    Array<float>{shared_at<char>(offset), kDtype}.store(0, as_operand(h[i], kDtype));
  }
  if constexpr (kCluster) {
    constexpr int kPieceUnits = kFragmentBytes / Weights::kElementBytes;
    constexpr int kPieces = kMmaRows * kWarpUnits / kPieceUnits;
    const int piece = seat.lane % kPieces, first_unit = seat.unit - seat.lane / 4;
    Fragment* own = shared_at<Fragment>(
        buffer + Weights::offset(piece % kMmaRows, first_unit + piece / kMmaRows * kPieceUnits));
    __syncwarp();
    const Fragment values = *own;
#pragma unroll 1
    for (int other = seat.lane / kPieces; other < blocks; other += kWarp / kPieces) {
      if (other == seat.block) continue;
      *static_cast<Fragment*>(__cluster_map_shared_rank(own, other)) = values;
    }
  }
}

// Two buffers of h take turns, so one barrier a firing is enough.
template <Dtype kDtype, bool kCluster>
CWT_DEVICE void loop_forward(const Loop<float>& loop) {
  const MmaTiling& tiling = loop.bands[0].mma;
  const Cells<float> cells = loop.cells().known_as<Cell::kLstm, kDtype>();
  const WarpSeat<kCluster> seat(loop);
  Walk walk(loop.firings(seat.first_row), Pass::kForward);
  const Multiplier<kDtype, kCluster> weights(loop, seat.block);

  float h[2] = {}, c[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!seat.taken[i]) continue;
    h[i] = cells.h(loop.initial_row(seat.row + i), seat.unit);
    c[i] = Carry<float>(loop.layout, loop.band(), seat.row + i, seat.unit).first_c();
  }
  // Loaded a firing ahead, so that global memory does not hold up the loop.
  Quad<float> next_sums[2] = {};
  int next_row = 0;
  RowCursor cursor(loop, walk.firing, seat.firings[0]);
  const auto prefetch = [&](int firing) {
    next_row = cursor.take(seat.row, firing + walk.way, seat.firings[0]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (among(firing, seat.firings[i])) next_sums[i] = cells.bulk_sums(next_row + i, seat.unit);
    }
  };
  prefetch(walk.firing);

  if constexpr (kCluster) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }
  int buffer = 0;
  const auto publish = [&] {
    broadcast<kDtype>(seat, tiling.blocks, buffer, h);
    if constexpr (kCluster) {
      __cluster_barrier_arrive();
    } else {
      __syncthreads();
    }
  };
  publish();
#pragma unroll 1
  for (;; walk.advance()) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.at(i / 2, i % 2) = next_sums[i % 2].at[i / 2];
    const int row = next_row;
    prefetch(walk.next());
    if constexpr (kCluster) __cluster_barrier_wait();
    if (!walk.going()) break;

    weights.template multiply<true>(buffer, 0, sums);
    Cells<float>::Firing firings[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Without a branch, the two rows' cells can overlap.
      float new_c = c[i];
      firings[i] =
          cells.fire({{sums.at(0, i), sums.at(1, i), sums.at(2, i), sums.at(3, i)}}, new_c);
      const bool fires = among(walk.firing, seat.firings[i]);
      h[i] = fires ? firings[i].h : h[i];
      c[i] = fires ? new_c : c[i];
    }
    buffer = tiling.round_tiles * kTileBytes - buffer;
    publish();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (among(walk.firing, seat.firings[i])) cells.record(row + i, seat.unit, firings[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (seat.taken[i])
      Carry<float>(loop.layout, loop.band(), seat.row + i, seat.unit).last_c() = c[i];
  }
}

// Multiplies the block's d_sums, and leaves each part of dh with the block that owns its unit.
// The parts are arranged by sender, unit and batch row.
template <bool kFirstRound, Dtype kDtype, bool kCluster>
CWT_DEVICE void send_partials(const Multiplier<kDtype, kCluster>& weights, const MmaTiling& tiling,
                              const WarpSeat<kCluster>& seat, int round, Pair* partials) {
  constexpr int kSlices = kCluster ? 1 : kLoneSlices;
  const int slice = seat.warp % kSlices, run = seat.warp / kSlices + round * tiling.warps();
  if (kCluster && run >= tiling.runs()) return;
  Sums sums = {};
  weights.template multiply<kFirstRound>(slice * tiling.round_tiles * kTileBytes, round, sums);

  int first_unit = run * kWarpOutputs;
  if constexpr (kCluster) {
    partials = static_cast<Pair*>(__cluster_map_shared_rank(partials, first_unit / kClusterUnits));
    first_unit %= kClusterUnits;
  }
  partials += ((seat.block + slice) * tiling.block_units + first_unit) * kMmaRows / 2 + seat.lane;
#pragma unroll
  for (int i = 0; i < 4; ++i) partials[i * kWarp] = {{sums.at(i, 0), sums.at(i, 1)}};
}

// In a cluster, a block may send its next partials while another still reads these, so two buffers
// take turns.
template <Dtype kDtype, bool kCluster>
CWT_DEVICE void loop_backward(const Loop<float>& loop) {
  using Weights = Multiplier<kDtype, kCluster>;
  const MmaTiling& tiling = loop.bands[0].mma;
  const Cells<float> cells = loop.cells().known_as<Cell::kLstm, kDtype>();
  const WarpSeat<kCluster> seat(loop);
  Walk walk(loop.firings(seat.first_row), Pass::kBackward);
  const Weights weights(loop, seat.block);

  float dh[2] = {}, dc[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (seat.taken[i])
      dc[i] = Carry<float>(loop.layout, loop.band(), seat.row + i, seat.unit).d_c();
  }
  Cells<float>::Saved next[2] = {};
  float next_dh[2] = {};
  int row = 0;
  RowCursor cursor(loop, walk.firing, seat.firings[0]);
  const auto prefetch = [&](int firing) {
    row = cursor.take(seat.row, firing + walk.way, seat.firings[0]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!among(firing, seat.firings[i])) continue;
      next[i] = cells.saved(row + i, seat.unit);
      next_dh[i] = cells.d_h(row + i, seat.unit);
    }
  };
  prefetch(walk.firing);

  if constexpr (kCluster) {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }
  int buffer = 0;
#pragma unroll 1
  for (; walk.going(); walk.advance()) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Quad<float> d_sums = {};
      if (among(walk.firing, seat.firings[i])) {
        d_sums = cells.differentiate(row + i, seat.unit, next[i], next_dh[i] + dh[i], dc[i]);
      }
#pragma unroll
      for (float& value : d_sums.at) value = as_operand(value, kDtype);
      const int offset = Weights::offset(seat.block_row + i, 4 * seat.block_unit);
      Array<float>{shared_at<char>(offset), kDtype}.store(0, d_sums);
    }
    prefetch(walk.next());
    __syncthreads();

    Pair* partials = shared_at<Pair>(tiling.partials_start) + buffer;
    send_partials<true>(weights, tiling, seat, 0, partials);
    if constexpr (kCluster) {
      buffer = tiling.partial_floats() / 2 - buffer;
      if (tiling.rounds > 1) send_partials<false>(weights, tiling, seat, 1, partials);
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
    } else {
      __syncthreads();
    }

    Pair total = {};
#pragma unroll
    for (int sender = 0; sender < (kCluster ? kMaxClusterBlocks : kLoneSlices); ++sender) {
      if (kCluster && sender >= tiling.blocks) continue;
      const Pair part = partials[sender * blockDim.x + threadIdx.x];
      total = {{total.of_row[0] + part.of_row[0], total.of_row[1] + part.of_row[1]}};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (among(walk.firing, seat.firings[i])) dh[i] = total.of_row[i];
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!seat.taken[i]) continue;
    cells.d_h(loop.initial_row(seat.row + i), seat.unit) = dh[i];
    Carry<float>(loop.layout, loop.band(), seat.row + i, seat.unit).d_c() = dc[i];
  }
}

template <Dtype kDtype, bool kCluster, Pass kPass>
__global__ void __launch_bounds__(kThreads<kCluster>, 1)
    mma_loop_kernel(const __grid_constant__ Loop<float> loop) {
  if constexpr (kCompiled<kCluster> && kPass == Pass::kForward) {
    loop_forward<kDtype, kCluster>(loop);
  } else if constexpr (kCompiled<kCluster>) {
    loop_backward<kDtype, kCluster>(loop);
  }
}

template <Dtype kDtype, bool kCluster>
auto mma_kernel_for(Pass pass) {
  return pass == Pass::kForward ? mma_loop_kernel<kDtype, kCluster, Pass::kForward>
                                : mma_loop_kernel<kDtype, kCluster, Pass::kBackward>;
}

template <bool kCluster>
auto mma_kernel_for(Pass pass, Dtype dtype) {
  return dtype == Dtype::kFloat16    ? mma_kernel_for<Dtype::kFloat16, kCluster>(pass)
         : dtype == Dtype::kBfloat16 ? mma_kernel_for<Dtype::kBfloat16, kCluster>(pass)
                                     : mma_kernel_for<Dtype::kFloat32, kCluster>(pass);
}

}  // namespace

void run_mma_loop(const Plan<float>& plan, Span stage) {
  const Layout<float>& layout = plan.layout;
  const MmaTiling& tiling = plan.bands[stage.begin].mma;
  const auto kernel = tiling.blocks > 1 ? mma_kernel_for<true>(plan.pass, layout.dtype)
                                        : mma_kernel_for<false>(plan.pass, layout.dtype);
  const dim3 grid(static_cast<unsigned>(ceil_div(layout.batch, kMmaRows) * tiling.blocks),
                  layout.directions);
  plan.context.stream.launch(
      kernel, {grid, tiling.threads(), static_cast<size_t>(tiling.shared_bytes), tiling.blocks},
      Loop<float>(plan, stage));
}

}  // namespace cwt::cuda
