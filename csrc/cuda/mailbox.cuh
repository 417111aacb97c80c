// How the blocks of a cluster pass data through one another's shared memory.
#pragma once

#include "cuda/mma.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
// Kernels with clusters are left empty for these GPUs, but their text must still compile.
#define __cluster_barrier_arrive() ((void)0)
#define __cluster_barrier_wait() ((void)0)
#define __cluster_map_shared_rank(pointer, rank) (pointer)
#endif

namespace cwt::cuda {

// Every thread of the cluster takes part in each exchange, so none gets two ahead, and two buffers
// are enough. A block may be written to only while it runs, so the cluster meets before the first.
class Mailbox {
 public:
  CWT_DEVICE Mailbox() {
    arrive();
    wait();
  }

  // `place` is in this block's shared memory, and stands for the same place in `block`'s.
  CWT_DEVICE void send(void* place, const Fragment& words, int block) const {
    *static_cast<Fragment*>(__cluster_map_shared_rank(place, block)) = words;
  }

  // This waits for the thread's earlier stores, so those to global memory should come after it.
  CWT_DEVICE void arrive() const { __cluster_barrier_arrive(); }

  CWT_DEVICE void wait() const { __cluster_barrier_wait(); }
};

}  // namespace cwt::cuda
