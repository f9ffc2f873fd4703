// Flags are always pushed into the waiter's window: nobody spins on a peer's memory.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transport/group.hpp"
#include "transport/network.cuh"

namespace deep_ep {

// Within our node, by seat:

// By one thread. Sets our word of `flags` on rank `to`.
__device__ inline void signal_rank(const Peers& peers, Flags& flags, int to, uint64_t value) {
  store_relaxed(peers.at(to, &flags.from[peers.rank]), value);
}

// Sets our word of `flags` on each rank in `to`. It orders nothing, which is enough to hand a slot back: by then its
// contents are in shared memory, where no later write to the slot can change them.
__device__ inline void signal(const Peers& peers, Flags& flags, RankSet to, uint64_t value) {
  if (to.has(lane())) signal_rank(peers, flags, lane(), value);
}

// Whoever sees a signal or put that follows this also sees what the warp wrote, and what its block wrote before their
// last __syncthreads.
__device__ inline void release_writes() {
  __syncwarp();
  fence_release();
}

// Anywhere in the group, by rank:

__device__ inline int lane_rank(int rank_block) { return rank_block * kWarpSize + lane(); }

// By a block of 32 warps, which take a rank each.
template <class Work>
__device__ void for_each_rank(const Group& group, Work work) {
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    if (const int rank = rank_block * kWarpSize + warp(); rank < group.size()) work(rank);
  }
}

// By one thread. The network may reorder two values of one word, so the first must be known to have landed.
__device__ inline void signal_word(const Group& group, uint64_t* word, int to, uint64_t value) {
  if (group.is_mapped(to)) {
    store_relaxed(group.at(to, word), value);
  } else {
    network::signal({word, value}, group.topology.pe[to]);
  }
}

__device__ inline void signal(const Group& group, GroupFlags& flags, int rank_block, RankSet to, uint64_t value) {
  if (to.has(lane())) signal_word(group, flags.from(group.rank()), lane_rank(rank_block), value);
}

}  // namespace deep_ep
