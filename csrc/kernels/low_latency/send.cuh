// How a low-latency send begins and ends. There are no acknowledgements, because they would land in a peer's region
// after it has finished and perhaps reused it as scratch. Instead:
//
//   - every call flags every unmasked rank, with data or without;
//   - the host runs the receive of call n - 2 before send n;
//   - so a peer's flag n - 1 proves that it has received n - 3, and phase n mod 3 is free there, as is our
//     staging area of that phase.
//
// A send therefore waits only for the previous call's flags, and not at all if that call's receive has run.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

namespace detail {

// Returns the ranks of the band that the send can still go to.
__device__ __noinline__ inline RankSet give_up_sending(const Context& context, int rank_block, RankSet ranks,
                                                       RankSet late) {
  if (lanes_where(has_failed(context))) {
    fail(context, {Cause::kOverwritten}, context.group.rank());  // Does nothing if the failure was one of ours.
    return {};
  }
  mask(context.group, rank_block, late);
  return ranks - late;
}

__device__ __noinline__ inline RankSet still_reachable(const Context& context, int rank_block) {
  return lanes_where(has_failed(context)) ? RankSet{} : unmasked_in(context.group, rank_block);
}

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
      const uint64_t evicted = load_relaxed(group.control().membership.evicted.from(lane_rank(rank_block)));
      // A peer cannot be further than this call. If it claims to be, it has gone on without us.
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

__device__ inline CallHeader header_for(const Exchange& p, const LowLatencyCall& call, const ReturnList& answered,
                                        int target) {
  return {p.context.signature, call.number, answered.sources.has(target) ? answered.id : 0, 0, p.tokens};
}

// By one thread. A remote rank's hello travels with its flag.
__device__ inline void put_header(const Exchange& p, const LowLatencyCall& call, const CallHeader& header, int target) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  CallHeader& staged = link_control(group).headers_out[call.phase][target] = header;
  fence_release();  // The hello, to the network card. It also acquires the other blocks' counts of their puts.
  network::put_by_thread(&state.header(call.phase, group.rank()), &staged, sizeof(CallHeader),
                         completing_signal(group, state, call.number, target), group.topology.pe[target]);
}

// By one thread, once every block has read the ledger.
__device__ inline void advance_state(const Exchange& p, const LowLatencyCall& call, uint64_t record) {
  LowLatencyState& state = p.region.state();
  state.calls = state.number_by_request[p.request_id] = call.number;
  if (call.record) p.context.trace->number_by_request[p.request_id] = record, p.context.trace->calls = record + 1;
}

// Each block adds its share to the flags. A rank that any block has given up on is left with a flag that falls short.
__device__ inline void close_by_increments(const Exchange& p, const LowLatencyCall& call, uint64_t record) {
  const Group& group = p.context.group;
  uint32_t* begun = &group.control().membership.begun_blocks;
  const uint32_t earlier = lane() == 0 ? take_number(begun) : 0;  // The answer travels while the workers send.
  ControlChannel::leave();
  fence_release();  // This block's data has reached the peers before its share does.
  if (call.ranks.has(lane())) add_increment(group, p.region.state(), call.number, lane());
  if (lane() == 0 && earlier == gridDim.x - 1) *begun = 0, advance_state(p, call, record);
}

// The last block to finish sets the flags. That takes a round trip to memory longer, but needs no atomics on a peer.
__device__ inline void close_by_last_block(const Exchange& p, const LowLatencyCall& call, const ReturnList& answered,
                                           uint64_t record) {
  const Group& group = p.context.group;
  uint64_t* finished = &group.control().membership.finished_blocks;
  // The high half counts the blocks that gave up on a rank, which then does not have all of its data.
  const uint64_t ours = uint64_t{!call.ok} << 32 | 1;

  ControlChannel::leave();
  fence_release();  // This block's data has reached the mapped peers before it is counted, and so before the flags.
  const uint64_t total = from_lane(0, lane() == 0 ? fetch_add(finished, ours) : 0) + ours;
  if (uint32_t(total) != gridDim.x) return;

  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet ranks = total >> 32 ? call.ranks.rank_blocks[rank_block] & still_reachable(p.context, rank_block)
                                      : call.ranks.rank_blocks[rank_block];
    if (const int target = lane_rank(rank_block); ranks.has(lane())) {
      group.is_mapped(target) ? raise_flag(group, p.region.state(), call.number, target)
                              : put_header(p, call, header_for(p, call, answered, target), target);
    }
  }
  if (lane() == 0) *finished = 0, advance_state(p, call, record);
}

}  // namespace detail

// The doorman's whole job in a send. A combine gives the return list that it answers.
template <bool kTraced>
__device__ void control_send(const Exchange& p, ControlChannel& channel, const ReturnList* answered) {
  const Group& group = p.context.group;
  const ReturnList list = answered ? *answered : ReturnList{};
  const uint64_t record = kTraced ? load_relaxed(&p.context.trace->calls) : 0;
  Stopwatch watch(p.context, kTraced, kFirstSpan, record, true);
  LowLatencyCall call = detail::await_free_phase(p, watch);
  if (kTraced) call.record = &record_of(p.context, record);
  channel.publish_call(call);
  for (int rank_block = 0; blockIdx.x == 0 && rank_block < group.rank_blocks(); ++rank_block) {
    if (const int target = lane_rank(rank_block); call.ranks.has(target) && group.is_mapped(target)) {
      *group.at(target, &p.region.state().header(call.phase, group.rank())) = detail::header_for(p, call, list, target);
    }
  }
  if (kTraced && blockIdx.x == 0) {
    open_record(p.context, record, call.number, p.tokens);
    call.record->row_bytes = p.region.row_bytes + p.region.scale_words * kWordBytes;
  }
  __syncwarp();
  if (!kAcrossNodes && p.peer_atomics) {
    detail::close_by_increments(p, call, record);
  } else {
    detail::close_by_last_block(p, call, list, record);
  }
  if (kTraced && lane() == 0) record_end(*call.record, kFirstSpan, false);
}

}  // namespace deep_ep
