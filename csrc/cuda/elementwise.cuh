// Runs independent element-wise jobs, each over some bands, all in one launch.
// A job has count(layout, band), for host and device, and operator()(layout, band, index).
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/layout.cuh"

namespace cwt::cuda {

// Splits a job's index into (outer, batch row, column).
struct Place {
  int64_t outer, row;
  int column;

  CWT_DEVICE Place(int64_t index, int64_t batch, int columns) {
    const int64_t line = index / columns;
    column = static_cast<int>(index - line * columns);
    outer = line / batch;
    row = line - outer * batch;
  }
};

// Jobs that move whole rows give each thread four columns, a quarter of the row apart. That shares
// the schedule's divisions, keeps four loads in flight, and leaves a warp's accesses adjacent.
CWT_INLINE int lanes_for(int columns) { return ceil_div(columns, 4); }

// A job that can go round a row again gives a long one to a warp.
CWT_INLINE int row_lanes(int columns) {
  return lanes_for(columns < 4 * kWarp ? columns : 4 * kWarp);
}

template <class Visit>
CWT_DEVICE void each_of_four(int lane, int lanes, int columns, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (lane + i * lanes < columns) visit(i, lane + i * lanes);
  }
}

template <class T, class Load, class Store>
CWT_DEVICE void copy_row(int lane, int lanes, int columns, Load load, Store store) {
  for (; lane < columns; lane += 4 * lanes) {
    Quad<T> values = {};
    each_of_four(lane, lanes, columns, [&](int i, int column) { values.at[i] = load(column); });
    each_of_four(lane, lanes, columns, [&](int i, int column) { store(column, values.at[i]); });
  }
}

template <class Job>
struct Task {
  Span bands;
  Job job;
  unsigned first_block = 0, blocks = 0;

  // Takes the next blocks of the grid, enough for its largest band.
  template <class T>
  void claim(dim3& grid, const Layout<T>& layout, const std::vector<BandPlan>& plans,
             const Device& device) {
    constexpr int kBlocksPerProcessor = 16, kMaxGridHeight = 65535;
    int64_t count = 0;
    for (int index = bands.begin; index < bands.end; ++index) {
      count = std::max(count, job.count(layout, plans[index]));
    }
    first_block = grid.x;
    blocks = smaller(ceil_div(count, kMaxThreads), kBlocksPerProcessor * device.processors);
    grid.x += blocks;
    grid.y = std::max<unsigned>(grid.y, std::min(bands.end - bands.begin, kMaxGridHeight));
  }

  template <class T>
  CWT_DEVICE void run(const Layout<T>& layout) const {
    const unsigned block = blockIdx.x - first_block;
    if (block >= blocks) return;
#pragma unroll 1
    for (int own = bands.begin + blockIdx.y; own < bands.end; own += gridDim.y) {
      const BandPlan& band = layout.band(own);
      const int64_t count = job.count(layout, band);
#pragma unroll 1
      for (int64_t index = block * kMaxThreads + threadIdx.x; index < count;
           index += blocks * kMaxThreads) {
        job(layout, band, index);
      }
    }
  }
};

template <class Job>
Task<Job> on(Span bands, const Job& job) {
  return {bands, job};
}

template <class... Jobs>
struct Tasks : Task<Jobs>... {};

// Without a stated number of resident blocks, ptxas spills to reach one of its own choosing.
template <class T, class... Jobs>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == sizeof(float) ? 2 : 1)
    elementwise_kernel(const __grid_constant__ Layout<T> layout,
                       const __grid_constant__ Tasks<Jobs...> tasks) {
  (static_cast<const Task<Jobs>&>(tasks).run(layout), ...);
}

template <class T, class... Jobs>
void launch_elementwise(const Stream& stream, const Layout<T>& layout,
                        const std::vector<BandPlan>& plans, Task<Jobs>... tasks) {
  dim3 grid(0, 0);
  (tasks.claim(grid, layout, plans, stream.device), ...);
  if (grid.x == 0) return;
  stream.launch(elementwise_kernel<T, Jobs...>, {grid}, layout, Tasks<Jobs...>{tasks...});
}

}  // namespace cwt::cuda
