// How a low-latency send begins and ends. There are no acknowledgements, because they would land in a peer's region
// after it has finished and perhaps reused it as scratch. Instead:
//
//   - every call flags every unmasked rank, with data or without;
//   - the host runs the receive of call n - 2 before send n;
//   - so a peer's flag n - 1 proves that it has received n - 3, and phase n mod 3 is free there.
//
// A send therefore waits only for the previous call's flags, and not at all if that call's receive has run.
#pragma once

#include "kernels/low_latency/door.cuh"

namespace deep_ep {

namespace detail {

// Returns the ranks that the send can still go to.
__device__ __noinline__ inline RankSet give_up_sending(const Context& context, RankSet ranks, RankSet late) {
  if (lanes_where(has_failed(context))) {
    fail(context, {Cause::kOverwritten}, context.peers.rank);  // Does nothing if the failure was one of ours.
    return {};
  }
  mask(context.peers, late);
  return ranks - late;
}

__device__ __noinline__ inline RankSet still_reachable(const Context& context) {
  return lanes_where(has_failed(context)) ? RankSet{} : unmasked(context.peers);
}

__device__ inline Turn await_free_phase(const Exchange& p) {
  const Peers& peers = p.context.peers;
  const Membership& membership = peers.control().membership;
  const Ledger& ledger = p.region.ledger();
  uint64_t previous;
  uint32_t failed;
  RankSet masked;
  const RankSet late = await_everyone(p.context, [&] {
    previous = load_relaxed(&ledger.calls);
    failed = load_relaxed(&ledger.health.failed);
    masked = {load_relaxed(&membership.masked)};
    const uint64_t evicted = load_relaxed(&membership.evicted.from[lane()]);
    const uint64_t sent = load_acquire(&ledger.sent.from[lane()]);
    // A peer cannot be further than this call. If it claims to be, it has gone on without us.
    const bool is_free = sent - previous <= 1 && !evicted;
    return is_free | masked.has(lane()) | (failed != 0);
  });

  const bool ok = !lanes_where(failed != 0) && !late.any();
  const RankSet ranks = peers.everyone() - from_lane(0, masked);
  return {previous + 1, int((previous + 1) % kPhases), ok ? ranks : give_up_sending(p.context, ranks, late), ok};
}

// The last block to finish sets the flags. Blocks are counted, so no number of tokens can signal early; and a plain
// store also works between GPUs that have no atomics on each other's memory.
__device__ inline void close_send(const Exchange& p, const Turn& turn) {
  const Peers& peers = p.context.peers;
  Ledger& ledger = p.region.ledger();
  uint64_t* finished = &peers.control().membership.finished_blocks;
  // The high half counts the blocks that gave up on a rank, which then does not have all of its data.
  const uint64_t ours = uint64_t{!turn.ok} << 32 | 1;

  fence_release();  // This block's data has reached the peers before it is counted, and so before the flags.
  const uint64_t total = from_lane(0, lane() == 0 ? fetch_add(finished, ours) : 0) + ours;
  if (uint32_t(total) != gridDim.x) return;

  signal(peers, ledger.sent, total >> 32 ? turn.ranks & still_reachable(p.context) : turn.ranks, turn.number);
  if (lane() == 0) {
    *finished = 0;
    ledger.calls = ledger.tickets[p.ticket] = turn.number;
  }
}

}  // namespace detail

// The doorman's whole job in a send. A combine gives the return list that it answers.
__device__ inline void keep_send_door(const Exchange& p, Door& door, const ReturnList* answered) {
  const Peers& peers = p.context.peers;
  const ReturnList list = answered ? *answered : ReturnList{};
  const Turn turn = detail::await_free_phase(p);
  door.announce_turn(turn);
  if (blockIdx.x == 0 && turn.ranks.has(lane())) {
    const Hello hello{p.context.signature, turn.number, list.sources.has(lane()) ? list.id : 0, 0, p.tokens};
    *peers.at(lane(), &p.region.ledger().hello[turn.phase][peers.rank]) = hello;
  }
  __syncwarp();
  Door::leave();
  detail::close_send(p, turn);
}

}  // namespace deep_ep
