// Barriers within a block. They only ever wait for its own copies and warps, so they need no deadline.
#pragma once

#include "device/memory.cuh"

namespace deep_ep {

// The block's numbered barriers, for warps that are in different code. Each completes when `threads` have arrived or
// are waiting, and then the waiters see what all of them wrote.
__device__ inline void arrive_at(int barrier, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void wait_at(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// An mbarrier, in shared memory.
class Barrier {
 public:
  // One thread, before a __syncthreads.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // One thread. Releases its earlier accesses to the waiters.
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Returns once the barrier has completed for the n-th time, counted from 0, with n mod 2 == `parity`.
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
        "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"  // Sleeps instead of spinning.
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
