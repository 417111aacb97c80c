// The pretend GPU: its settings, and how it runs a grid.
//
// A cluster's threads are fibers of one host thread. Each runs as far ahead as its barriers let it,
// within a warp that does, within a block that does, in an order drawn from a seed. So a missing
// barrier reads stale or unwritten memory (which holds NaN), and does so repeatably.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

// The tests read and write this through ctypes; see `Gpu` in emulator.py.
struct Gpu {
  int processors, shared_bytes, architecture, largest_cluster;
  long stream;  // a launch on any other fails
  int seed;
  int launches, cublas_calls;  // so far
  long cublas_work;            // multiply-adds
  int failing_launch;          // the number of one that fails
  char transposed;             // 'A', 'B' or 'C': that operand of `mma` mixes up its lanes
  char no_barrier[64];         // the "file:line" of a barrier that does nothing
};

extern "C" {
__attribute__((visibility("default"), used)) inline Gpu emulated_gpu;
}

inline const char* fault;  // of the running launch

struct Warp {
  long arrivals = 0;
  float a[2][16][16], b[2][8][16];  // operands of `mma`, whose calls take turns
};

struct Block {
  dim3 index;
  std::vector<unsigned char> shared;
  std::vector<Warp> warps;
  long arrivals = 0;
  bool started = false;
  unsigned finished = 0;  // threads
};

struct Thread {
  Block* block;
  unsigned index;
  long warp_barriers = 0, block_barriers = 0, cluster_barriers = 0;
  const long* counter = nullptr;  // it is blocked until this reaches `target`
  long target = 0;
  bool finished = false;
};

struct Cluster {
  std::vector<Block> blocks;
  long arrivals = 0;
  std::function<void()> kernel;
};

inline Cluster cluster;
inline Thread* self;

// Unlike swapcontext, these builtins make no system call.
using Jump = void* [5];
inline Jump scheduler;

__attribute__((noinline, no_sanitize("address"))) inline void jump(Jump to) {
  __builtin_longjmp(to, 1);
}

__attribute__((noinline, no_sanitize("address"))) inline void transfer(Jump from, Jump to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// Runs one kernel after another, for whichever thread it is given.
struct Fiber {
  static constexpr size_t kStackBytes = 64 * 1024;
  static inline Fiber* running;

  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Jump resume;

  Fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&context, serve, 0);
    running = this;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
  }

  static void yield() { transfer(running->resume, scheduler); }

  static void serve() {
    for (;;) {
      yield();
      cluster.kernel();
      self->finished = true;
      ++self->block->finished;
    }
  }
};

inline std::deque<Fiber> fibers;

inline void wait_until(const long& counter, long target) {
  self->counter = &counter;
  self->target = target;
  if (counter < target) Fiber::yield();
}

inline Warp& own_warp() { return self->block->warps[self->index / 32]; }

inline void sync_warp() { wait_until(++own_warp().arrivals, ++self->warp_barriers * 32); }

inline void sync_block() {
  wait_until(++self->block->arrivals, ++self->block_barriers * blockDim.x);
}

inline void arrive_in_cluster() { ++cluster.arrivals, ++self->cluster_barriers; }

inline void wait_in_cluster() {
  wait_until(cluster.arrivals, self->cluster_barriers * blockDim.x * cluster.blocks.size());
}

inline void barrier(void (*action)(), const char* file, int line) {
  const char* removed = emulated_gpu.no_barrier;
  if (!*removed || !(std::string(file) + ":" + std::to_string(line)).ends_with(removed)) action();
}

inline void* map_shared(const void* own, unsigned rank) {
  Block& other = cluster.blocks.at(rank);
  if (!other.started || other.finished == blockDim.x) fault = "that block is not running";
  return other.shared.data() +
         (static_cast<const unsigned char*>(own) - self->block->shared.data());
}

// Takes `count` parts in a random order, again and again until none moves. Says whether any did.
template <class Advance>
bool exhaust(unsigned count, std::minstd_rand& random, Advance advance) {
  for (bool any = false;; any = true) {
    const unsigned first = random() % count, step = random() % 2 ? 1 : count - 1;
    bool moved = false;
    for (unsigned i = 0; i < count; ++i) moved |= advance((first + i * step) % count);
    if (!moved) return any;
  }
}

inline void run_cluster(std::minstd_rand& random) {
  std::vector<Thread> threads;
  for (Block& block : cluster.blocks) {
    for (unsigned index = 0; index < blockDim.x; ++index) threads.push_back({&block, index});
  }
  while (fibers.size() < threads.size()) fibers.emplace_back();
  const auto advance = [&](unsigned number) {
    self = &threads[number];
    if (self->finished || (self->counter && *self->counter < self->target)) return false;
    self->block->started = true;
    threadIdx.x = self->index;
    blockIdx = self->block->index;
    Fiber::running = &fibers[number];
    transfer(scheduler, Fiber::running->resume);
    return true;
  };
  exhaust(cluster.blocks.size(), random, [&](unsigned block) {
    return exhaust(blockDim.x / 32, random, [&](unsigned warp) {
      return exhaust(32, random,
                     [&](unsigned lane) { return advance(block * blockDim.x + warp * 32 + lane); });
    });
  });
  if (std::ranges::all_of(threads, &Thread::finished)) return;
  fault = "deadlock";
  fibers.clear();
}

inline void run_grid(size_t shared_bytes, unsigned cluster_size, std::function<void()> kernel) {
  std::minstd_rand random(emulated_gpu.seed * 7919 + emulated_gpu.launches);
  std::vector<unsigned> order(gridDim.x / cluster_size * gridDim.y);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  cluster.kernel = kernel;
  for (const unsigned number : order) {
    cluster.arrivals = 0;
    cluster.blocks.clear();
    for (unsigned block = number * cluster_size; cluster.blocks.size() < cluster_size; ++block) {
      cluster.blocks.push_back({{block % gridDim.x, block / gridDim.x}});
      if (shared_bytes == 0) continue;
      cluster.blocks.back().shared.assign(shared_bytes, 0xff);
      cluster.blocks.back().warps.resize(blockDim.x / 32);
    }
    if (shared_bytes > 0) {
      run_cluster(random);
      continue;
    }
    // Without shared memory there are no barriers, and threads are plain calls.
    blockIdx = cluster.blocks[0].index;
    const bool rising = random() % 2;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = rising ? i : blockDim.x - 1 - i;
      kernel();
    }
  }
}

}  // namespace emulation
