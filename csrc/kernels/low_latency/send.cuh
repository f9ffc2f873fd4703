// The control warp's part of a low-latency send, for both dispatch and combine. It waits until the call's phase is free
// on every target, lets the worker warps write, and then raises this rank's flag on each target (flags.cuh).
//
// Send n overwrites phase n mod 3, which call n - 3 used last. So each target must have finished receive n - 3. Targets
// do not acknowledge that, because an acknowledgement could land in a region that its owner has finished with and is
// using as scratch memory. The flags of later sends prove it instead:
//
//   1. On every rank, the host runs the receive of call m - 2 before the send of call m.
//   2. So a peer that has made send n - 1 has finished receive n - 3.
//   3. Every send raises its flag on every unmasked rank, even one that it has no data for.
//   4. So once this rank sees a peer's flag for call n - 1, the phase is free on that peer.
//
// The same flags prove that this rank's staging area for the phase is free, since the peers have received all the puts
// that call n - 3 made from it.
//
// A send therefore waits only for the previous call's flags. If this rank has already run the receive of that call, it
// has seen those flags, and the send does not wait at all.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

namespace detail {

// Handles a wait that ended in a failure or a time-out, and returns those of `ranks` that the send can still go to. If
// the mode has not failed, then `context.shrink` is set and the late ranks are masked.
__device__ __noinline__ inline RankSet give_up_sending(const Context& context, int rank_block, RankSet ranks,
                                                       RankSet late) {
  if (lanes_where(has_failed(context))) {
    // If a kernel set the failure word, this does nothing. Any other nonzero value means that the caller has
    // overwritten the region.
    fail(context, {Cause::kOverwritten}, context.group.rank());
    return {};
  }
  mask(context.group, rank_block, late);
  return ranks - late;
}

// The ranks of a rank block that no share of this send has given up on.
__device__ __noinline__ inline RankSet still_reachable(const Context& context, int rank_block) {
  return lanes_where(has_failed(context)) ? RankSet{} : unmasked_in(context.group, rank_block);
}

// Waits until every unmasked peer has raised its flag for the previous call, which frees this call's phase as explained
// above. Returns the call's number, phase and targets. Called by the control warp for every share.
__device__ inline LowLatencyCall await_free_phase(const Exchange& p, Stopwatch& watch) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  LowLatencyCall call{0, 0, {}, true};
  uint64_t previous, since_ns = 0;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    uint32_t failed;
    RankSet masked;
    const RankSet late = await_rank_block(p.context, rank_block, since_ns, watch, [&] {
      previous = load_relaxed(&state.calls);
      failed = load_relaxed(&state.health.failed);
      masked = masked_in(group, rank_block);
      const uint64_t evicted = load_relaxed(group.control().masks.evicted.from(lane_rank(rank_block)));
      // The flag must show the previous call or this one, since a peer cannot get further without this rank. A peer
      // that is further, or that has set the eviction word, has masked this rank and must not be written to. For a
      // peer that is behind, the unsigned difference wraps around to a large number.
      const bool is_free = latest_send(state, previous, lane_rank(rank_block)) - previous <= 1 && !evicted;
      return is_free | masked.has(lane()) | (failed != 0);
    });

    RankSet ranks = group.everyone_in(rank_block) - from_lane(0, masked);
    if (lanes_where(failed != 0) || late.any())
      ranks = give_up_sending(p.context, rank_block, ranks, late), call.ok = false;
    call.ranks.rank_blocks[rank_block] = ranks;
  }
  call.number = previous + 1, call.phase = call.number % kPhases;
  return call;
}

// The call header for `target`. In a combine, its `route` is the id of the dispatch that is being returned, or 0 if
// that dispatch did not accept the target's tokens. In a dispatch, `returns` is empty and `route` is 0.
__device__ inline CallHeader header_for(const Exchange& p, const LowLatencyCall& call, const ReturnList& returns,
                                        int target) {
  return {p.context.signature, call.number, returns.sources.has(target) ? returns.id : 0, 0, p.tokens};
}

// Sends the call header to a remote rank, in a put whose signal completes the flag. Called by one thread.
__device__ inline void put_header(const Exchange& p, const LowLatencyCall& call, const CallHeader& header, int target) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  CallHeader& staged = link_control(group).headers_out[call.phase][target] = header;
  fence_release();  // The network card must see the header before it gets the put.
  network::put_by_thread(&state.header(call.phase, group.rank()), &staged, sizeof(CallHeader),
                         completing_signal(group, state, call.number, target), group.topology.pe[target]);
}

// Stores the call number for the next send and for this call's receive. Called by one thread of the grid, and only
// after every share has read the previous number.
__device__ inline void advance_state(const Exchange& p, const LowLatencyCall& call, uint64_t record_number) {
  LowLatencyState& state = p.region.state();
  state.calls = state.number_by_request[p.request_id] = call.number;
  // Call 1 follows a reset. An older Decision (receive.cuh) must not pass for that of a new call with the same number.
  for (int rank_block = 0; call.number == 1 && rank_block < kRankBlocks; ++rank_block)
    p.context.group.own->decisions[rank_block] = 0;
  if (call.record)
    p.context.trace->number_by_request[p.request_id] = record_number, p.context.trace->calls = record_number + 1;
}

// Ends a send by having each share add its increment to the flag on every target. If any share has given up on a rank,
// the flag there stays short of the call number, so that rank never accepts incomplete data.
__device__ inline void close_by_increments(const Exchange& p, const LowLatencyCall& call, Share share,
                                           uint64_t record_number) {
  const Group& group = p.context.group;
  uint32_t* begun = &group.own->begun_shares;
  // Counts the shares that have read the state, so that the last of them can advance it. The atomic is issued here so
  // that its latency overlaps with the workers' stores.
  const uint32_t earlier_shares = lane() == 0 ? fetch_increment(begun) : 0;
  ControlChannel::leave();
  if (lane() == 0 && earlier_shares == share.count - 1) *begun = 0, advance_state(p, call, record_number);
  release_writes();  // This share's data must reach the peers before its increment does.
  if (call.ranks.has(lane())) add_increment(group, p.region.state(), call.number, lane(), share);
}

// Ends a send by having the last share to finish raise all flags. This takes one more round trip to memory than
// close_by_increments, but needs no atomics on a peer's memory.
__device__ inline void close_by_last_share(const Exchange& p, const LowLatencyCall& call, Share share,
                                           const ReturnList& returns, uint64_t record_number) {
  const Group& group = p.context.group;
  uint64_t* finished = &group.own->finished_shares;
  // The counter's low half counts finished shares. Its high half counts the shares that gave up on a rank; such a rank
  // lacks some of its data and must not get a flag.
  const uint64_t contribution = uint64_t{!call.ok} << 32 | 1;

  ControlChannel::leave();
  // This share's data must reach the mapped peers before the share is counted, and so before the flags.
  fence_release();
  const uint64_t total = from_lane(0, lane() == 0 ? fetch_add(finished, contribution) : 0) + contribution;
  if (uint32_t(total) != share.count) return;
  if (lane() == 0) *finished = 0, advance_state(p, call, record_number);
  // Acquires the other shares' data through their counts, and releases it to whoever sees the flags below.
  release_writes();

  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet ranks = total >> 32 ? call.ranks.rank_blocks[rank_block] & still_reachable(p.context, rank_block)
                                      : call.ranks.rank_blocks[rank_block];
    const int target = lane_rank(rank_block);
    // If only some shares gave up on a rank, the counter of its pack (packs.cuh) has not returned to 0.
    if (total >> 32 && target < group.size() && !group.is_mapped(target)) link_control(group).packed[target] = 0;
    if (ranks.has(lane())) {
      group.is_mapped(target) ? raise_flag(group, p.region.state(), call.number, target)
                              : put_header(p, call, header_for(p, call, returns, target), target);
    }
  }
}

}  // namespace detail

// Everything that the control warp does for one share of a send. A combine passes its return list, and a dispatch
// passes null. When it returns, a fence has released all that the receive reads of this rank's own state.
template <bool kTraced>
__device__ void control_send(const Exchange& p, ControlChannel& channel, Share share, const ReturnList* returns) {
  const Group& group = p.context.group;
  const ReturnList list = returns ? *returns : ReturnList{};
  const uint64_t record_number = kTraced ? load_relaxed(&p.context.trace->calls) : 0;
  Stopwatch watch(p.context, kTraced && share.index == 0, kFirstSpan, record_number, true);
  LowLatencyCall call = detail::await_free_phase(p, watch);
  if (kTraced) call.record = &record_of(p.context, record_number);
  channel.publish_call(call);
  // Share 0 writes the call header to the mapped targets. Remote targets get theirs from put_header.
  for (int rank_block = 0; share.index == 0 && rank_block < group.rank_blocks(); ++rank_block) {
    if (const int target = lane_rank(rank_block); call.ranks.has(target) && group.is_mapped(target)) {
      *group.at(target, &p.region.state().header(call.phase, group.rank())) = detail::header_for(p, call, list, target);
    }
  }
  if (kTraced && share.index == 0) {
    open_record(p.context, record_number, call.number, p.tokens);
    call.record->row_bytes = p.region.row_bytes + p.region.scale_words * kWordBytes;
  }
  __syncwarp();
  if (p.uses_peer_atomics()) {
    detail::close_by_increments(p, call, share, record_number);
  } else {
    detail::close_by_last_share(p, call, share, list, record_number);
  }
  if (kTraced && lane() == 0) record_end(*call.record, kFirstSpan, false);
}

}  // namespace deep_ep
