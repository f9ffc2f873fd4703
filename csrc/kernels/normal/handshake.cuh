// Every normal-mode kernel opens with a handshake among all ranks. A peer's hello proves that its previous kernel has
// ended, so the ring may take a new shape, and it shows that the peer is making the same call.
#pragma once

#include "kernels/normal/params.hpp"
#include "kernels/wait.cuh"

namespace deep_ep {

struct Call {
  uint64_t number;      // From 1.
  uint64_t last_stamp;  // Of earlier calls; the same on all ranks.
  int most_tokens;      // On any rank.
  bool ok;

  // The flag value that stands for step `index` of this call.
  __device__ uint64_t stamp(unsigned index) const { return last_stamp + 1 + index; }
};

__device__ inline uint64_t next_call_number(const Peers& peers) { return peers.control().progress.calls + 1; }

namespace detail {

__device__ inline Call shake_hands(const Context& context, int tokens, uint64_t route, int slots) {
  const Peers& peers = context.peers;
  Control& control = peers.control();
  Call call{next_call_number(peers), control.progress.stamps, 0, false};
  if (lanes_where(has_failed(context))) return call;

  const Hello ours{context.signature, call.number, route, slots, tokens};
  Hello* hellos = control.hello[call.number % 2];
  if (blockIdx.x == 0) {
    if (lane() < peers.size) *peers.at(lane(), &hellos[peers.rank]) = ours;
    publish(peers, control.arrived, peers.everyone(), call.number);
  }
  if (!wait(context, control.arrived, peers.everyone(), call.number)) return call;

  const Hello theirs = lane() < peers.size ? hellos[lane()] : ours;
  const bool agrees = theirs.signature == ours.signature && theirs.route == route && theirs.slots == slots;
  if (const unsigned others = lanes_where(!agrees)) {
    fail_by_mismatch(context, {others}, hellos);
    return call;
  }
  call.most_tokens = __reduce_max_sync(kAllLanes, theirs.tokens);
  call.ok = true;
  return call;
}

}  // namespace detail

// By every block. The hello also publishes what block 0 has written to peers so far.
__device__ inline Call open_call(const Context& context, int tokens, uint64_t route = 0, int slots = 0) {
  __shared__ Call call;
  __syncthreads();
  if (warp() == 0) {
    const Call result = detail::shake_hands(context, tokens, route, slots);
    if (lane() == 0) call = result;
  }
  __syncthreads();
  return call;
}

// By every block. The last one to finish prepares for the next call. If this call failed, that block alone is told so,
// and can spoil the outputs with nobody else still writing them.
[[nodiscard]] __device__ inline bool close_call(const Context& context, const Call& call, unsigned stamps_used) {
  Progress& progress = context.peers.control().progress;
  bool must_poison = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // Our outputs, and our failure if any, before our count.
    if (atomicAdd(&progress.blocks_done, 1) == gridDim.x - 1) {
      __threadfence();  // The other blocks' likewise.
      progress.blocks_done = progress.producer_claims = progress.consumer_claims = 0;
      progress.calls = call.number;
      progress.stamps = call.last_stamp + stamps_used;
      must_poison = has_failed(context);
    }
  }
  return __syncthreads_or(must_poison);
}

}  // namespace deep_ep
