// The time loop of an LSTM or a GRU on tensor cores, in one block or a cluster; see mma_tiling.h.
#include "cuda/mailbox.cuh"
#include "cuda/multiplier.cuh"
#include "cuda/time_loop.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#pragma nv_diag_suppress declared_but_not_referenced  // kernels that a GPU cannot run are empty
#endif

namespace cwt::cuda {
namespace {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;
#endif

// A lone block's stand-in for the Mailbox.
struct NoMailbox {};

template <Block kBlock>
using MailboxOf = std::conditional_t<in_cluster(kBlock), Mailbox, NoMailbox>;

// The unit, and the adjacent batch rows, that a thread runs the cell for.
template <Block kBlock>
struct ThreadCells {
  static constexpr int kRows = thread_rows(kBlock);

  int lane, warp, block, first_row;  // the first row is the block's
  int block_unit, unit, block_row, row;
  int firings[kRows];
  bool taken[kRows];

  CWT_DEVICE ThreadCells(const Loop<float>& loop, Pass pass) {
    const MmaTiling& tiling = loop.bands[0].mma;
    const unsigned blocks = in_cluster(kBlock) ? tiling.blocks : 1;
    lane = threadIdx.x % kWarp;
    warp = threadIdx.x / kWarp;
    block = blockIdx.x % blocks;
    first_row = blockIdx.x / blocks * kMmaRows;
    if (pass == Pass::kForward) {  // where the product leaves the sums
      constexpr int kSlices = slices(kBlock, Pass::kForward);
      block_unit = warp / kSlices * kWarpUnits + lane / 4;
      block_row = lane % 4 * 2 + warp % kSlices;
    } else {
      block_unit = threadIdx.x % tiling.block_units;
      block_row = threadIdx.x / tiling.block_units * kRows;
    }
    unit = block * tiling.block_units + block_unit;
    row = first_row + block_row;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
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

template <Dtype kDtype, Block kBlock>
CWT_DEVICE Multiplier<kDtype, kBlock> load_weights(const Loop<float>& loop, int block) {
  const MmaTiling& tiling = loop.bands[0].mma;
  const char* start = reinterpret_cast<const char*>(loop.layout.scratch) +
                      loop.band().fragments * Multiplier<kDtype, kBlock>::kElementBytes;
  return {tiling, reinterpret_cast<const Fragment*>(start) + block * tiling.block_fragments()};
}

// Sends the h that a warp has just stored to the cluster's other blocks, in 16-byte pieces.
template <Dtype kDtype, Block kBlock>
CWT_DEVICE void forward_to_cluster(const ThreadCells<kBlock>& own, int blocks, int buffer,
                                   const Mailbox& mailbox) {
  constexpr int kLineElements = Multiplier<kDtype, kBlock>::kLineElements;
  constexpr int kRows = 4 * thread_rows(kBlock), kPieces = kRows * kWarpUnits / kLineElements;
  const int piece = own.lane % kPieces;
  const int line = (own.unit - own.lane / 4) / kLineElements + piece / kRows;
  Fragment* place =
      shared_at<Fragment>(buffer + line * kLineBytes) + (own.block_row % 2 * kRows + piece % kRows);
  __syncwarp();
  const Fragment values = *place;
  // Each block starts with its own neighbour, so that they do not all queue for the same one.
#pragma unroll 1
  for (int ahead = 1 + own.lane / kPieces; ahead < blocks; ahead += kWarp / kPieces) {
    const int other = own.block + ahead;
    mailbox.send(place, values, other < blocks ? other : other - blocks);
  }
  mailbox.arrive();
}

// Two warps have each half of the inner dimension, and each finishes half of the rows.
CWT_DEVICE Quad<float> add_slices(const Sums& sums, int slice, Quad<float>* partials) {
  partials[threadIdx.x ^ kWarp] = slice ? sums.of_row(0) : sums.of_row(1);
  Quad<float> total = slice ? sums.of_row(1) : sums.of_row(0);
  __syncthreads();
  total.add(partials[threadIdx.x]);
  return total;
}

// Two buffers of h take turns, so one exchange a firing is enough.
template <Cell kCell, Dtype kDtype, Block kBlock>
CWT_DEVICE void loop_forward(const Loop<float>& loop) {
  using Weights = Multiplier<kDtype, kBlock>;
  constexpr int kRows = thread_rows(kBlock), kSlices = slices(kBlock, Pass::kForward);
  const MmaTiling& tiling = loop.bands[0].mma;
  const MailboxOf<kBlock> mailbox{};
  const Cells<float> cells = loop.cells().known_as<kCell, kDtype>();
  const ThreadCells<kBlock> own(loop, Pass::kForward);
  Walk walk(loop.firings(own.first_row), Pass::kForward);
  const Weights weights = load_weights<kDtype, kBlock>(loop, own.block);
  const int slice = own.warp % kSlices, first_tile = slice * tiling.round_tiles;
  const int tiles = slice ? tiling.operand_tiles - first_tile : tiling.round_tiles;

  float h[kRows] = {}, c[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!own.taken[i]) continue;
    h[i] = cells.h(loop.initial_row(own.row + i), own.unit);
    c[i] = Carry<float>(loop.layout, loop.band(), own.row + i, own.unit).first_c();
  }
  // Loaded a firing ahead, so that global memory does not hold up the loop.
  Quad<float> next_sums[kRows] = {};
  int next_row = 0;
  RowCursor cursor(loop, walk.firing, own.firings[0]);
  const auto prefetch = [&](int firing) {
    next_row = cursor.take(own.row, firing + walk.way, own.firings[0]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (among(firing, own.firings[i])) next_sums[i] = cells.bulk_sums(next_row + i, own.unit);
    }
  };
  prefetch(walk.firing);

  int buffer = 0;
  const auto publish = [&] {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int offset = buffer + Weights::offset(own.block_row + i, own.unit);
      Array<float>{shared_at<char>(offset), kDtype}.store(0, as_operand(h[i], kDtype));
    }
    if constexpr (in_cluster(kBlock)) {
      forward_to_cluster<kDtype>(own, tiling.blocks, buffer, mailbox);
    } else {
      __syncthreads();
    }
  };
  publish();
#pragma unroll 1
  for (;; walk.advance()) {
    Quad<float> sums[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] = next_sums[i];
    const int row = next_row;
    prefetch(walk.next());
    if constexpr (in_cluster(kBlock)) mailbox.wait();
    if (!walk.going()) break;

    const Sums product = weights.template multiply<0>(buffer + first_tile * kTileBytes, tiles);
    Cells<float>::Firing firings[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if constexpr (kSlices == 1) {
        sums[i].add(product.of_row(i));
      } else {
        sums[i].add(add_slices(product, slice, shared_at<Quad<float>>(tiling.partials_start)));
      }
      // Without a branch, the rows' cells can overlap.
      float new_c = c[i];
      firings[i] = cells.fire(sums[i], new_c);
      const bool fires = among(walk.firing, own.firings[i]);
      c[i] = fires ? new_c : c[i];
      h[i] = kCell == Cell::kGru ? c[i] : fires ? firings[i].h : h[i];  // which saves registers
    }
    buffer = tiling.operand_tiles * kTileBytes - buffer;
    publish();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (among(walk.firing, own.firings[i])) cells.record(row + i, own.unit, firings[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (own.taken[i]) Carry<float>(loop.layout, loop.band(), own.row + i, own.unit).last_c() = c[i];
  }
}

// Partial gradients are arranged by sender, batch row and unit, but for a swap against bank
// conflicts. The offset is in floats.
CWT_DEVICE int partial_offset(int block_units, int sender, int row, int unit) {
  return (sender * kMmaRows + row) * block_units + (unit ^ row / 2 * 8);
}

// Multiplies the block's d_sums for a run of units, and leaves the result with their owner.
template <int kRound, Dtype kDtype, Block kBlock>
CWT_DEVICE void send_partials(const Multiplier<kDtype, kBlock>& weights, const MmaTiling& tiling,
                              const ThreadCells<kBlock>& own, float* partials,
                              const MailboxOf<kBlock>& mailbox) {
  constexpr int kSlices = slices(kBlock, Pass::kBackward), kUnits = max_units(kBlock);
  constexpr int kTiles = 4 * kUnits / Multiplier<kDtype, kBlock>::kTileElements;  // in a cluster
  const int slice = own.warp % kSlices;
  const int run = own.warp / kSlices + kRound * max_threads(kBlock) / kWarp;
  if (in_cluster(kBlock) && run >= tiling.runs()) return;
  const int tiles = in_cluster(kBlock) ? kTiles : tiling.round_tiles;
  const Sums sums = weights.template multiply<kRound * kTiles>(slice * tiles * kTileBytes, tiles);

  const int unit = run * kWarpOutputs + own.lane / 4 * 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = own.lane % 4 * 2 + i;
    const Quad<float> values = sums.of_row(i);
    if constexpr (in_cluster(kBlock)) {
      mailbox.send(partials + partial_offset(kUnits, own.block, row, unit % kUnits),
                   as_words(values), unit / kUnits);
    } else {
      *reinterpret_cast<Quad<float>*>(
          partials + partial_offset(tiling.block_units, slice, row, unit)) = values;
    }
  }
}

template <Cell kCell, Dtype kDtype, Block kBlock>
CWT_DEVICE void loop_backward(const Loop<float>& loop) {
  using Weights = Multiplier<kDtype, kBlock>;
  constexpr int kRows = thread_rows(kBlock);
  const MmaTiling& tiling = loop.bands[0].mma;
  const MailboxOf<kBlock> mailbox{};
  const Cells<float> cells = loop.cells().known_as<kCell, kDtype>();
  const ThreadCells<kBlock> own(loop, Pass::kBackward);
  Walk walk(loop.firings(own.first_row), Pass::kBackward);
  const Weights weights = load_weights<kDtype, kBlock>(loop, own.block);
  const int block_units = in_cluster(kBlock) ? max_units(kBlock) : tiling.block_units;
  const int senders = in_cluster(kBlock) ? tiling.blocks : slices(kBlock, Pass::kBackward);

  float dh[kRows] = {}, dc[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (own.taken[i]) dc[i] = Carry<float>(loop.layout, loop.band(), own.row + i, own.unit).d_c();
  }
  Cells<float>::Saved next[kRows] = {};
  float next_dh[kRows] = {};
  int row = 0;
  RowCursor cursor(loop, walk.firing, own.firings[0]);
  const auto prefetch = [&](int firing) {
    row = cursor.take(own.row, firing + walk.way, own.firings[0]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!among(firing, own.firings[i])) continue;
      next[i] = cells.saved(row + i, own.unit);
      next_dh[i] = cells.d_h(row + i, own.unit);
    }
  };
  prefetch(walk.firing);

  int buffer = 0;
#pragma unroll 1
  for (; walk.going(); walk.advance()) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Quad<float> d_sums = {};
      if (among(walk.firing, own.firings[i])) {
        d_sums = cells.differentiate(row + i, own.unit, next[i], next_dh[i] + dh[i], dc[i]);
      }
#pragma unroll
      for (float& value : d_sums.at) value = as_operand(value, kDtype);
      const int offset = Weights::offset(own.block_row + i, 4 * own.block_unit);
      Array<float>{shared_at<char>(offset), kDtype}.store(0, d_sums);
    }
    prefetch(walk.next());
    __syncthreads();

    float* partials = shared_at<float>(tiling.partials_start) + buffer;
    send_partials<0>(weights, tiling, own, partials, mailbox);
    if constexpr (in_cluster(kBlock)) {
      send_partials<1>(weights, tiling, own, partials, mailbox);
      buffer = tiling.sent_floats() - buffer;
      mailbox.arrive();
      mailbox.wait();
    } else {
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float* parts =
          partials + partial_offset(block_units, 0, own.block_row + i, own.block_unit);
      Quad<float> totals = {};
#pragma unroll
      for (int sender = 0; sender < kMaxMmaUnits / max_units(kBlock); ++sender) {
        if (sender < senders) totals.at[sender % 4] += parts[sender * kMmaRows * block_units];
      }
      if (among(walk.firing, own.firings[i])) dh[i] = totals.sum();
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!own.taken[i]) continue;
    cells.d_h(loop.initial_row(own.row + i), own.unit) = dh[i];
    Carry<float>(loop.layout, loop.band(), own.row + i, own.unit).d_c() = dc[i];
  }
}

template <Cell kCell, Dtype kDtype, Block kBlock, Pass kPass>
__global__ void __launch_bounds__(max_threads(kBlock), 1)
    mma_loop_kernel(const __grid_constant__ Loop<float> loop) {
  constexpr bool kCompiled = kArchitecture >= (in_cluster(kBlock) ? 90 : 80);
  if constexpr (kCompiled && kPass == Pass::kForward) {
    loop_forward<kCell, kDtype, kBlock>(loop);
  } else if constexpr (kCompiled) {
    loop_backward<kCell, kDtype, kBlock>(loop);
  }
}

template <Cell kCell, Dtype kDtype, Block kBlock>
auto mma_kernel_for(Pass pass) {
  return pass == Pass::kForward ? mma_loop_kernel<kCell, kDtype, kBlock, Pass::kForward>
                                : mma_loop_kernel<kCell, kDtype, kBlock, Pass::kBackward>;
}

template <Cell kCell, Dtype kDtype>
auto mma_kernel_for(Pass pass, Block block) {
  return block == Block::kNarrow ? mma_kernel_for<kCell, kDtype, Block::kNarrow>(pass)
         : block == Block::kWide ? mma_kernel_for<kCell, kDtype, Block::kWide>(pass)
                                 : mma_kernel_for<kCell, kDtype, Block::kLone>(pass);
}

template <Cell kCell>
auto mma_kernel_for(Pass pass, Block block, Dtype dtype) {
  return dtype == Dtype::kFloat16    ? mma_kernel_for<kCell, Dtype::kFloat16>(pass, block)
         : dtype == Dtype::kBfloat16 ? mma_kernel_for<kCell, Dtype::kBfloat16>(pass, block)
                                     : mma_kernel_for<kCell, Dtype::kFloat32>(pass, block);
}

}  // namespace

void run_mma_loop(const Plan<float>& plan, Span stage) {
  const Layout<float>& layout = plan.layout;
  const MmaTiling& tiling = plan.bands[stage.begin].mma;
  const auto kernel = layout.cell == Cell::kLstm
                          ? mma_kernel_for<Cell::kLstm>(plan.pass, tiling.block, layout.dtype)
                          : mma_kernel_for<Cell::kGru>(plan.pass, tiling.block, layout.dtype);
  const dim3 grid(static_cast<unsigned>(ceil_div(layout.batch, kMmaRows) * tiling.blocks),
                  layout.directions);
  plan.context.stream.launch(
      kernel, {grid, tiling.threads, static_cast<size_t>(tiling.shared_bytes), tiling.blocks},
      Loop<float>(plan, stage));
}

}  // namespace cwt::cuda
