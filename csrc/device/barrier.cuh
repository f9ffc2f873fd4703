// Barriers within a block. They wait only for the block's own warps and copies, never for a peer, so they need no
// time-out.
#pragma once

#include "device/memory.cuh"

namespace deep_ep {

// The block's numbered hardware barriers, which synchronize warps that run different code. A barrier completes once
// `threads` threads have called either function, and the waiters then see what all of them wrote. arrive_at does not
// wait.
__device__ inline void arrive_at(int barrier, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void wait_at(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// An mbarrier. The object must be in shared memory.
class Barrier {
 public:
  // Called by one thread, which must synchronize with the barrier's other users before they touch it.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Counts one arrival for the calling thread, and releases its earlier memory accesses to the waiters.
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Waits for the barrier's n-th completion, counted from 0, where `parity` is n mod 2.
  __device__ void wait(unsigned parity) const {
    while (!passed(parity)) {
    }
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ bool passed(unsigned parity) const {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p;"
#if DEEP_EP_SM90
        "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"  // Suspends the thread instead of spinning.
#else
        "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  uint64_t state_;
};

}  // namespace deep_ep
