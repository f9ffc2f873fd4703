// How a rank tells another that a send is complete.
//
// A flag ends up at the call's number << kCountBits, and gets there only once all of the data has landed:
//
//   - on one node, each block adds a share behind its own data, and the shares make up one call;
//   - where GPUs have no atomics on each other's memory, the last block stores the whole value;
//   - over the network nothing keeps a flag behind the data, and a fence would hold the kernel until all of it had
//     landed. So every put adds 1, and the last adds whatever is then missing, in whichever order they land.
#pragma once

#include "kernels/low_latency/params.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// By one thread. The number in the flag that `source` would set for `call`.
__device__ inline uint64_t latest_send(LowLatencyState& state, uint64_t number, int source) {
  return load_acquire(state.sent(number, source)) >> LowLatencyState::kCountBits;
}

// Sends data of the current call to a remote rank, from the staging area.
__device__ inline void put_counted(const Exchange& p, uint64_t number, int target, void* to, const void* from,
                                   int bytes) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  if (lane() == 0) fetch_add(state.added(number, target), 1);
  release_writes();  // The staged bytes, to the network card.
  network::put_by_warp(to, from, bytes, {state.sent(number, group.rank()), 1, network::Signal::kAdd},
                       group.topology.pe[target]);
}

// By one thread, which has acquired the count of puts. The signal that completes `call` on a remote rank.
__device__ inline network::Signal completing_signal(const Group& group, LowLatencyState& state, uint64_t number,
                                                    int target) {
  const uint64_t total = number << LowLatencyState::kCountBits,
                 missing = total - load_relaxed(state.added(number, target));
  store_relaxed(state.added(number, target), total);
  return {state.sent(number, group.rank()), missing, network::Signal::kAdd};
}

// By one thread of each block.
__device__ inline void add_increment(const Group& group, LowLatencyState& state, uint64_t number, int target) {
  const uint64_t increment = blockIdx.x == 0 ? (1 << LowLatencyState::kCountBits) - (gridDim.x - 1) : 1;
  add_to_peer(group.at(target, state.sent(number, group.rank())), increment);
}

// By one thread.
__device__ inline void raise_flag(const Group& group, LowLatencyState& state, uint64_t number, int target) {
  if (group.is_mapped(target)) {
    store_relaxed(group.at(target, state.sent(number, group.rank())), number << LowLatencyState::kCountBits);
  } else {
    network::signal(completing_signal(group, state, number, target), group.topology.pe[target]);
  }
}

}  // namespace deep_ep
