// Who takes part: masks, and the clean that brings ranks back into step. Both kernels are one warp.
#pragma once

#include "kernels/low_latency/flags.cuh"
#include "kernels/wait.cuh"

namespace deep_ep {

__device__ inline RankSet masked_in(const Group& group, int rank_block) {
  return {load_relaxed(&group.control().membership.masked.rank_blocks[rank_block].bits)};
}

__device__ inline RankSet unmasked_in(const Group& group, int rank_block) {
  return group.everyone_in(rank_block) - masked_in(group, rank_block);
}

// A masked rank may be alive and merely slow. It must not then write into slots that later calls have given to others,
// so it gets an eviction word, which its sends check first.
__device__ __noinline__ inline void mask(const Group& group, int rank_block, RankSet ranks) {
  Membership& membership = group.control().membership;
  if (lane() == 0) atomicOr(&membership.masked.rank_blocks[rank_block].bits, ranks.bits);
  signal(group, membership.evicted, rank_block, ranks, 1);
}

__global__ void mask_kernel(const __grid_constant__ MaskParams p) {
  const Group& group = p.context.group;
  Membership& membership = group.control().membership;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet before = unmasked_in(group, rank_block), returning = p.unmask.rank_blocks[rank_block] - before;
    __syncwarp();
    mask(group, rank_block, p.mask.rank_blocks[rank_block] & before);
    if (p.status && lane_rank(rank_block) < group.size()) p.status[lane_rank(rank_block)] = !before.has(lane());
    if (!returning.any()) continue;

    if (lane() == 0) atomicAnd(&membership.masked.rank_blocks[rank_block].bits, ~returning.bits);
    // A rank that has kept making calls is still in step, and its next send needs to know that we are too.
    if (returning.has(lane())) raise_flag(group, *p.state, p.state->calls, lane_rank(rank_block));
    network::fence();  // The eviction must not land after its repeal,
    signal(group, membership.evicted, rank_block, returning, 0);
    network::fence();  // nor that after the next eviction.
  }
}

namespace detail {

// A barrier that remembers nothing, so that one which times out does not put the next out of step: the waiter clears
// the words that it has seen, and takes its own back from those who did not come. They are removed from `ranks`.
__device__ inline bool meet(const Context& context, GroupFlags& words, GroupSet& ranks, bool& abandoned) {
  const Group& group = context.group;
  release_writes();  // What we have sent or zeroed so far is in place before a peer passes,
  network::fence();  // over the network too.
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block)
    signal(group, words, rank_block, ranks.rank_blocks[rank_block], 1);

  bool complete = true;
  uint64_t since_ns = 0;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    uint64_t* theirs = words.from(lane_rank(rank_block));
    const RankSet absent = spin(
        ranks.rank_blocks[rank_block], since_ns, [&] { return load_acquire(theirs) != 0; },
        [&](RankSet) {
          return (abandoned = abandoned || is_abandoned(context)) || has_passed(since_ns, context.timeout_ns);
        });
    ranks.rank_blocks[rank_block] = ranks.rank_blocks[rank_block] - absent;
    if (ranks.rank_blocks[rank_block].has(lane())) store_relaxed(theirs, 0);
    if (!absent.any()) continue;
    network::fence();  // Our word must not land after its withdrawal,
    signal(group, words, rank_block, absent, 0);
    network::quiet();  // nor still stand when the absent come to a later barrier.
    complete = false;
  }
  return complete;
}

}  // namespace detail

// The first barrier keeps us from zeroing under a peer's last send, and the second keeps our next send from arriving
// before a peer has zeroed. Both are outside the region, which may hold anything.
__global__ void clean_kernel(const __grid_constant__ CleanParams p) {
  const Group& group = p.context.group;
  Membership& membership = group.control().membership;
  GroupSet present{};
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    present.rank_blocks[rank_block] = unmasked_in(group, rank_block);
    store_relaxed(membership.zeroed.from(lane_rank(rank_block)), 0);  // A peer's answer to a clean that we gave up on.
  }

  bool abandoned = false;
  const bool complete = detail::meet(p.context, membership.cleaning, present, abandoned);
  for (int i = lane(); i < sizeof(LowLatencyState) / kVectorBytes; i += kWarpSize)
    reinterpret_cast<uint4*>(p.state)[i] = {};
  __syncwarp();
  if (!abandoned && (complete || p.context.shrink)) detail::meet(p.context, membership.zeroed, present, abandoned);
  // Peers are not told: a notice would land in their regions, which may be scratch.
  if (abandoned) return fail(p.context, {Cause::kAbandoned}, group.rank());

  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet absent = unmasked_in(group, rank_block) - present.rank_blocks[rank_block];
    __syncwarp();
    if (!absent.any()) continue;
    p.context.shrink ? mask(group, rank_block, absent)
                     : fail(p.context, {Cause::kTimeout, absent, rank_block}, group.rank());
  }
}

}  // namespace deep_ep
