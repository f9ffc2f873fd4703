// Which ranks take part in low-latency calls. A masked rank is neither sent to nor waited for. mask_kernel changes or
// reads the mask, and clean_kernel resets the low-latency state on all unmasked ranks together. Each runs as one warp,
// and every function here is called by a whole warp.
#pragma once

#include "kernels/low_latency/flags.cuh"
#include "kernels/wait.cuh"

namespace deep_ep {

__device__ inline RankSet masked_in(const Group& group, int rank_block) {
  return {load_relaxed(&group.own->masked.rank_blocks[rank_block].bits)};
}

__device__ inline RankSet unmasked_in(const Group& group, int rank_block) {
  return group.everyone_in(rank_block) - masked_in(group, rank_block);
}

// Masks `ranks`, and sets this rank's eviction word on each of them. A masked rank may be alive and merely slow, and
// could then overwrite memory that later calls are using. Every send therefore checks its eviction words before it
// writes.
__device__ __noinline__ inline void mask(const Group& group, int rank_block, RankSet ranks) {
  MaskFlags& masks = group.control().masks;
  if (lane() == 0) atomicOr(&group.own->masked.rank_blocks[rank_block].bits, ranks.bits);
  signal(group, masks.evicted, rank_block, ranks, 1);
}

// Reports the current mask in `p.status`, then masks `p.mask` and unmasks `p.unmask`.
__global__ void mask_kernel(const __grid_constant__ MaskParams p) {
  const Group& group = p.context.group;
  MaskFlags& masks = group.control().masks;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet was_unmasked = unmasked_in(group, rank_block),
                  to_unmask = p.unmask.rank_blocks[rank_block] - was_unmasked;
    __syncwarp();  // All lanes must read the mask before lane 0 changes it.
    mask(group, rank_block, p.mask.rank_blocks[rank_block] & was_unmasked);
    if (p.status && lane_rank(rank_block) < group.size()) p.status[lane_rank(rank_block)] = !was_unmasked.has(lane());
    if (!to_unmask.any()) continue;

    if (lane() == 0) atomicAnd(&group.own->masked.rank_blocks[rank_block].bits, ~to_unmask.bits);
    // A rank that kept making calls while it was masked is at the same call number, but got no flags from this rank.
    // Its next send waits for the flag of the latest call, so raise that flag.
    if (to_unmask.has(lane())) raise_flag(group, *p.state, p.state->calls, lane_rank(rank_block));
    network::fence();  // An earlier eviction must land before the signal that clears it.
    signal(group, masks.evicted, rank_block, to_unmask, 0);
    network::fence();  // The clearing signal must land before any later eviction.
  }
}

namespace detail {

// A barrier among `ranks`, on one word for each peer that is 0 or 1. Removes the ranks that timed out from `ranks`, and
// returns whether all arrived. Sets `abandoned` if the host asks to stop.
//
// A counting barrier would stay out of step after one time-out. This one leaves no state behind: each rank clears the
// words that it has seen, and withdraws its own word from the ranks that did not arrive.
__device__ inline bool clean_barrier(const Context& context, GroupFlags& words, GroupSet& ranks, bool& abandoned) {
  const Group& group = context.group;
  release_writes();  // Everything that this rank has sent or zeroed must be in place before a peer passes.
  network::fence();  // Earlier puts must also land before the barrier's signal.
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block)
    signal(group, words, rank_block, ranks.rank_blocks[rank_block], 1);

  bool complete = true;
  uint64_t since_ns = 0;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    uint64_t* peer_word = words.from(lane_rank(rank_block));
    bool arrived = !ranks.rank_blocks[rank_block].has(lane());
    // A word is cleared as soon as it is seen. Later, its peer might have given up and set it for its next clean.
    const auto take_word = [&] {
      if (!arrived && (arrived = load_acquire(peer_word) != 0)) store_relaxed(peer_word, 0);
      return arrived;
    };
    RankSet timed_out{};
    const RankSet absent =
        spin(ranks.rank_blocks[rank_block], context.opening_nap_ns, since_ns, take_word, [&](RankSet late) {
          if ((abandoned = abandoned || abandoned_because(context) != Cause::kNone)) return true;
          send_heartbeat(context, since_ns, rank_block, late);
          timed_out = overdue(context, late, lane_rank(rank_block), since_ns);
          // With `shrink`, the wait goes on until every late rank has timed out. Without, one time-out ends it.
          return context.shrink ? !(late - timed_out).any() : timed_out.any() || !complete;
        });
    if (!absent.any()) continue;
    ranks.rank_blocks[rank_block] = ranks.rank_blocks[rank_block] - timed_out;
    network::fence();  // This rank's word must land before its withdrawal.
    signal(group, words, rank_block, absent, 0);
    network::quiet();  // The withdrawal must land before an absent rank enters a later barrier.
    complete = false;
  }
  return complete;
}

}  // namespace detail

// Zeroes the low-latency state between two barriers. The first keeps a rank from zeroing while a peer's last send is
// still arriving. The second keeps a rank's next send from arriving before the peer has zeroed. The barriers' words lie
// outside the region, because the caller may have filled the region with anything.
__global__ void clean_kernel(const __grid_constant__ CleanParams p) {
  const Group& group = p.context.group;
  MaskFlags& masks = group.control().masks;
  GroupSet present{};
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    present.rank_blocks[rank_block] = unmasked_in(group, rank_block);
    // A peer may have set this word during an earlier clean that this rank gave up on.
    store_relaxed(masks.zeroed.from(lane_rank(rank_block)), 0);
  }

  bool abandoned = false;
  const bool complete = detail::clean_barrier(p.context, masks.cleaning, present, abandoned);
  acquire_puts(group);  // No earlier put may become visible after the zeroing.
  for (int i = lane(); i < sizeof(LowLatencyState) / kVectorBytes; i += kWarpSize)
    reinterpret_cast<uint4*>(p.state)[i] = {};
  __syncwarp();  // All lanes must finish zeroing before any lane records a failure in the state.
  if (!abandoned && (complete || p.context.shrink)) detail::clean_barrier(p.context, masks.zeroed, present, abandoned);
  // Peers get no failure signal, because it would land in their regions, which they may be using as scratch memory.
  if (abandoned) return fail(p.context, {Cause::kAbandoned}, group.rank());

  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet absent = unmasked_in(group, rank_block) - present.rank_blocks[rank_block];
    __syncwarp();  // All lanes must read the mask before lane 0 changes it.
    if (!absent.any()) continue;
    p.context.shrink ? mask(group, rank_block, absent)
                     : fail(p.context, {Cause::kTimeout, absent, rank_block}, group.rank());
  }
}

}  // namespace deep_ep
