// Who takes part: masks, and the clean that brings ranks back into step. Both kernels are one warp.
#pragma once

#include "kernels/low_latency/params.hpp"
#include "kernels/wait.cuh"

namespace deep_ep {

__device__ inline RankSet unmasked(const Peers& peers) {
  return peers.everyone() - RankSet{load_relaxed(&peers.control().membership.masked)};
}

// A masked rank may be alive and merely slow. It must not then write into slots that later calls have given to others,
// so it gets an eviction word, which its sends check first.
__device__ __noinline__ inline void mask(const Peers& peers, RankSet ranks) {
  Membership& membership = peers.control().membership;
  if (lane() == 0) atomicOr(&membership.masked, ranks.bits);
  signal(peers, membership.evicted, ranks, 1);
}

__global__ void mask_kernel(const __grid_constant__ MaskParams p) {
  const Peers& peers = p.context.peers;
  Membership& membership = peers.control().membership;
  const RankSet before = unmasked(peers), returning = p.unmask - before;
  __syncwarp();
  mask(peers, p.mask & before);
  if (lane() == 0) atomicAnd(&membership.masked, ~returning.bits);
  // A rank that has kept making calls is still in step, and its next send needs to know that we are too.
  signal(peers, p.ledger->sent, returning, p.ledger->calls);
  signal(peers, membership.evicted, returning, 0);
  if (p.status && lane() < peers.size) p.status[lane()] = !before.has(lane());
}

namespace detail {

// A barrier that remembers nothing, so that one which times out does not put the next out of step: the waiter clears
// the words that it has seen, and takes its own back from those who did not come. Returns them.
__device__ inline RankSet meet(const Context& context, Flags& words, RankSet ranks) {
  publish(context.peers, words, ranks, 1);
  const RankSet absent = spin(
      ranks, [&] { return load_acquire(&words.from[lane()]) != 0; },
      [&](RankSet, uint64_t since_ns) { return has_passed(since_ns, context.timeout_ns); });
  if ((ranks - absent).has(lane())) store_relaxed(&words.from[lane()], 0);
  signal(context.peers, words, absent, 0);
  return absent;
}

}  // namespace detail

// The first barrier keeps us from zeroing under a peer's last send, and the second keeps our next send from arriving
// before a peer has zeroed. Both are outside the region, which may hold anything.
__global__ void clean_kernel(const __grid_constant__ CleanParams p) {
  const Peers& peers = p.context.peers;
  Membership& membership = peers.control().membership;
  const RankSet ranks = unmasked(peers);
  store_relaxed(&membership.zeroed.from[lane()], 0);  // A peer's answer to a clean that we gave up on.

  RankSet absent = detail::meet(p.context, membership.cleaning, ranks);
  for (int i = lane(); i < sizeof(Ledger) / kVectorBytes; i += kWarpSize) reinterpret_cast<uint4*>(p.ledger)[i] = {};
  __syncwarp();
  if (!absent.any() || p.context.shrink) absent.bits |= detail::meet(p.context, membership.zeroed, ranks - absent).bits;

  if (!absent.any()) return;
  p.context.shrink ? mask(peers, absent) : fail(p.context, {Cause::kTimeout, absent}, peers.rank);
}

}  // namespace deep_ep
