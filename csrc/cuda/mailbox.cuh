// How the blocks of a cluster pass data through one another's shared memory.
//
// A cluster's barrier would wait for all of a block's global loads and stores. These stores are
// counted by an mbarrier at the receiver instead, which waits for nothing else.
#pragma once

#include "cuda/mma.cuh"

namespace cwt::cuda {

#ifdef __CUDACC__  // the tests' host emulation has its own
CWT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

CWT_DEVICE uint32_t address_in_block(const void* own, int block) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(block));
  return address;
}

CWT_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

CWT_DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               :
               : "r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

CWT_DEVICE void mbarrier_arrive(uint64_t* barrier, int expected_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(expected_bytes)
               : "memory");
}

// At the cluster's scope this would also empty the L1 cache, which shared memory does not need.
CWT_DEVICE void mbarrier_wait(uint64_t* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra again; }"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

CWT_DEVICE void store_async(void* place, const uint32_t (&words)[4], uint64_t* barrier, int block) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address_in_block(place, block)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
        "r"(words[3]), "r"(address_in_block(barrier, block))
      : "memory");
}
#endif

// In each exchange every block sends to all the others, so none gets two exchanges ahead, and two
// buffers are enough. A block cannot end before all that it is sent has come.
class Mailbox {
 public:
  // Every thread of the cluster calls this.
  CWT_DEVICE Mailbox(void* memory, int warps) : barriers_(static_cast<uint64_t*>(memory)) {
    if (threadIdx.x < 2) mbarrier_init(barriers_ + threadIdx.x, warps);
    sync_cluster();
  }

  // `place` is in this block's shared memory, and stands for the same place in `block`'s.
  CWT_DEVICE void send(void* place, const Fragment& words, int block) const {
    store_async(place, words.word, barrier(), block);
  }

  // Ends a warp's part in the exchange. Between them, the warps name all the bytes to come.
  CWT_DEVICE void arrive(int expected_bytes) const {
    if (threadIdx.x % kWarp == 0) mbarrier_arrive(barrier(), expected_bytes);
  }

  // For the block's own warps, and for all that is sent to it.
  CWT_DEVICE void wait() {
    mbarrier_wait(barrier(), exchanges_ / 2 % 2);
    ++exchanges_;
  }

 private:
  uint64_t* const barriers_;
  unsigned exchanges_ = 0;

  CWT_DEVICE uint64_t* barrier() const { return barriers_ + exchanges_ % 2; }
};

}  // namespace cwt::cuda
