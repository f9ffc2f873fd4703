// How a rank tells a target that a low-latency send is complete.
//
// Each source has a flag in the target's LowLatencyState. The flag reaches call_number << kCountBits only once all of
// the send's data has arrived. It gets there in one of three ways:
//
//   - On one node, each share of the send adds an increment after its own data. The increments sum to
//     1 << kCountBits.
//   - Without atomics on a peer's memory, the last share to finish stores the whole value. A group that spans nodes
//     always does this for the ranks within a node.
//   - The network does not order a flag after earlier puts, and a fence would keep the kernel running until they had
//     all landed. So each put adds 1 to the flag as it lands, and a final signal adds the remainder. In whichever order
//     they land, the flag reaches its value only with the last of them.
#pragma once

#include "kernels/low_latency/params.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// Returns the number of the latest complete send from `source`, and acquires that send's data. `call_number` only
// selects which phase's flag to read across nodes. Called by one thread.
__device__ inline uint64_t latest_send(LowLatencyState& state, uint64_t call_number, int source) {
  return load_acquire(state.sent(call_number, source)) >> LowLatencyState::kCountBits;
}

// Puts bytes from the staging area to a remote rank. Each put adds 1 to this rank's flag there, and is counted in
// `state.added` for completing_signal. Called by a whole warp.
__device__ inline void put_counted(const Exchange& p, uint64_t call_number, int target, void* to, const void* from,
                                   size_t bytes) {
  constexpr size_t kMaxPutBytes = 1 << 30;  // The size of one put must fit in 31 bits.
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  if (lane() == 0) fetch_add(state.added(call_number, target), ceil_div(bytes, kMaxPutBytes));
  release_writes();  // The network card must see the bytes in the staging area before it gets the put.
#pragma unroll 1
  for (size_t at = 0; at < bytes; at += kMaxPutBytes) {
    network::put_by_warp(static_cast<byte*>(to) + at, static_cast<const byte*>(from) + at,
                         min(bytes - at, kMaxPutBytes),
                         {state.sent(call_number, group.rank()), 1, network::Signal::kAdd}, group.topology.pe[target]);
  }
}

// Returns the signal that, together with the puts counted so far, brings the flag on a remote rank to its final value.
// Called by one thread, which must have acquired every share's additions to `state.added`.
__device__ inline network::Signal completing_signal(const Group& group, LowLatencyState& state, uint64_t call_number,
                                                    int target) {
  const uint64_t total = call_number << LowLatencyState::kCountBits,
                 missing = total - load_relaxed(state.added(call_number, target));
  store_relaxed(state.added(call_number, target), total);
  return {state.sent(call_number, group.rank()), missing, network::Signal::kAdd};
}

// Adds a share's increment to the flag on `target`. Share 0 adds the remainder, so that the increments have the same
// sum for any number of shares. Called by one thread for each share.
__device__ inline void add_increment(const Group& group, LowLatencyState& state, uint64_t call_number, int target,
                                     Share share) {
  const uint64_t increment = share.index == 0 ? (1 << LowLatencyState::kCountBits) - (share.count - 1) : 1;
  add_to_peer(group.at(target, state.sent(call_number, group.rank())), increment);
}

// Brings this rank's flag on `target` to its final value in one step. It has no fence, so the caller must already have
// released the data. Called by one thread.
__device__ inline void raise_flag(const Group& group, LowLatencyState& state, uint64_t call_number, int target) {
  if (group.is_mapped(target)) {
    store_relaxed(group.at(target, state.sent(call_number, group.rank())), call_number << LowLatencyState::kCountBits);
  } else {
    network::signal(completing_signal(group, state, call_number, target), group.topology.pe[target]);
  }
}

}  // namespace deep_ep
