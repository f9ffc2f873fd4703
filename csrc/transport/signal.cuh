// Setting flags on other ranks. A flag is always pushed into the window of the rank that waits for it, so that no rank
// polls a peer's memory. A signal orders nothing by itself: to publish data, call release_writes first.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transport/group.hpp"
#include "transport/network.cuh"

namespace deep_ep {

// These functions reach the ranks of this node, and take local ranks.

// Sets this rank's flag in `flags` on rank `to`. Called by one thread.
__device__ inline void signal_rank(const Peers& peers, Flags& flags, int to, uint64_t value) {
  store_relaxed(peers.at(to, &flags.from[peers.rank]), value);
}

// Sets this rank's flag in `flags` on each rank in `to`. Called by a whole warp. Handing a slot back needs no fence: by
// then the slot's contents are in shared memory, where a later write to the slot cannot change them.
__device__ inline void signal(const Peers& peers, Flags& flags, RankSet to, uint64_t value) {
  if (to.has(lane())) signal_rank(peers, flags, lane(), value);
}

// A release fence, called by a whole warp. Whoever sees a later signal or put of the warp also sees what the warp has
// written, and what its block wrote before the last __syncthreads.
__device__ inline void release_writes() {
  __syncwarp();
  fence_release();
}

// These functions reach any rank, and take ranks of the group.

// Must be called between a wait for a put's signal and a read of its bytes, by a whole warp. Before Hopper, a running
// kernel may see a NIC's writes out of order. The call then takes a round trip to the host, and otherwise does nothing.
__device__ inline void acquire_puts(const Group& group) {
  if (group.sees_puts_late()) network::acquire(group.control().arrived[0].from(0));
}

// The rank that this lane stands for in a rank block.
__device__ inline int lane_rank(int rank_block) { return rank_block * kWarpSize + lane(); }

// The ranks of a rank block other than this one. Called by a whole warp.
__device__ inline RankSet peers_in(const Group& group, int rank_block) {
  return group.everyone_in(rank_block) & RankSet{lanes_where(lane_rank(rank_block) != group.rank())};
}

// Calls `work(rank)` for every rank of the group, with one warp for each rank. Called by a whole block of 32 warps.
template <class Work>
__device__ void for_each_rank(const Group& group, Work work) {
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    if (const int rank = rank_block * kWarpSize + warp(); rank < group.size()) work(rank);
  }
}

// Sets the flag at `word` on rank `to`. Called by one thread. The network may reorder two signals to the same word, so
// the caller must know that the previous one has landed.
__device__ inline void signal_word(const Group& group, uint64_t* word, int to, uint64_t value) {
  if (group.is_mapped(to)) {
    store_relaxed(group.at(to, word), value);
  } else {
    network::signal({word, value}, group.topology.pe[to]);
  }
}

// Sets this rank's flag in `flags` on each rank in `to`, a subset of `rank_block`. Called by a whole warp.
__device__ inline void signal(const Group& group, GroupFlags& flags, int rank_block, RankSet to, uint64_t value) {
  if (to.has(lane())) signal_word(group, flags.from(group.rank()), lane_rank(rank_block), value);
}

}  // namespace deep_ep
