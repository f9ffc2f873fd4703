// Flags are always pushed into the waiter's window: nobody spins on a peer's memory.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transport/mapped.hpp"

namespace deep_ep {

// By one thread. Sets our word of `flags` on rank `to`.
__device__ inline void signal_rank(const Peers& peers, Flags& flags, int to, uint64_t value) {
  store_relaxed(peers.at(to, &flags.from[peers.rank]), value);
}

// Sets our word of `flags` on each rank in `to`. It orders nothing, which is enough to hand a slot back: by then its
// contents are in shared memory, where no later write to the slot can change them.
__device__ inline void signal(const Peers& peers, Flags& flags, RankSet to, uint64_t value) {
  if (to.has(lane())) signal_rank(peers, flags, lane(), value);
}

// A signal that carries data: whoever sees it also sees what this warp wrote, and what its block wrote before their
// last __syncthreads.
__device__ inline void publish(const Peers& peers, Flags& flags, RankSet to, uint64_t value) {
  __syncwarp();
  fence_release();
  signal(peers, flags, to, value);
}

}  // namespace deep_ep
