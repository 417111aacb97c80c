// Stands in for mbarriers, and for the stores to another block that they count.
#pragma once

#include <cstring>

#include "gpu.h"

namespace emulation {

inline long shared_offset(const void* own) {
  return static_cast<const unsigned char*>(own) - self->block->shared.data();
}

inline Mbarrier& mbarrier_of(Block& block, const void* own) {
  if (!block.mbarriers.contains(shared_offset(own))) fault = "the mbarrier is not initialised";
  return block.mbarriers[shared_offset(own)];
}

inline void count_on(Mbarrier& barrier, int arrivals, long bytes) {
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending < 0) fault = "too many arrivals";
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phases;
}

inline void mbarrier_init(uint64_t* barrier, int arrivals) {
  *barrier = 0;
  self->block->mbarriers[shared_offset(barrier)] = {arrivals, arrivals};
}

inline void mbarrier_arrive(uint64_t* barrier, int expected_bytes) {
  count_on(mbarrier_of(*self->block, barrier), 1, expected_bytes);
}

inline void wait_for_phase(uint64_t* barrier, int parity) {
  const long& phases = mbarrier_of(*self->block, barrier).phases;
  // A thread that sleeps through two phases finds the same parity, and must wait again.
  while (phases % 2 == parity) wait_until(phases, phases + 1);
}

inline void store_async(void* place, const uint32_t (&words)[4], uint64_t* barrier, int block) {
  Block& other = cluster.blocks.at(block);
  if (!other.started || other.finished == blockDim.x) fault = "that block is not running";
  if (shared_offset(place) % sizeof(words)) fault = "misaligned address";
  std::memcpy(other.shared.data() + shared_offset(place), words, sizeof(words));
  count_on(mbarrier_of(other, barrier), 0, -long{sizeof(words)});
}

}  // namespace emulation
