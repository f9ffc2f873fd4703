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

#include "kernels/low_latency/door.cuh"

namespace deep_ep {

namespace detail {

// Returns the ranks of the band that the send can still go to.
__device__ __noinline__ inline RankSet give_up_sending(const Context& context, int band, RankSet ranks, RankSet late) {
  if (lanes_where(has_failed(context))) {
    fail(context, {Cause::kOverwritten}, context.group.rank());  // Does nothing if the failure was one of ours.
    return {};
  }
  mask(context.group, band, late);
  return ranks - late;
}

__device__ __noinline__ inline RankSet still_reachable(const Context& context, int band) {
  return lanes_where(has_failed(context)) ? RankSet{} : unmasked_in(context.group, band);
}

__device__ inline Turn await_free_phase(const Exchange& p, Stopwatch& watch) {
  const Group& group = p.context.group;
  Ledger& ledger = p.region.ledger();
  Turn turn{0, 0, {}, true};
  uint64_t previous, since_ns = 0;
  for (int band = 0; band < group.bands(); ++band) {
    uint32_t failed;
    RankSet masked;
    const RankSet late = await_band(p.context, band, since_ns, watch, [&] {
      previous = load_relaxed(&ledger.calls);
      failed = load_relaxed(&ledger.health.failed);
      masked = masked_in(group, band);
      const uint64_t evicted = load_relaxed(group.control().membership.evicted.from(lane_rank(band)));
      // A peer cannot be further than this call. If it claims to be, it has gone on without us.
      const bool is_free = latest_send(ledger, previous, lane_rank(band)) - previous <= 1 && !evicted;
      return is_free | masked.has(lane()) | (failed != 0);
    });

    RankSet ranks = group.everyone_in(band) - from_lane(0, masked);
    if (lanes_where(failed != 0) || late.any()) ranks = give_up_sending(p.context, band, ranks, late), turn.ok = false;
    turn.ranks.bands[band] = ranks;
  }
  turn.number = previous + 1, turn.phase = turn.number % kPhases;
  return turn;
}

__device__ inline Hello hello_for(const Exchange& p, const Turn& turn, const ReturnList& answered, int target) {
  return {p.context.signature, turn.number, answered.sources.has(target) ? answered.id : 0, 0, p.tokens};
}

// By one thread. A remote rank's hello travels with its flag.
__device__ inline void put_hello(const Exchange& p, const Turn& turn, const Hello& hello, int target) {
  const Group& group = p.context.group;
  Ledger& ledger = p.region.ledger();
  Hello& staged = link_control(group).hellos_out[turn.phase][target] = hello;
  fence_release();  // The hello, to the network card. It also acquires the other blocks' counts of their puts.
  network::put_by_thread(&ledger.hello(turn.phase, group.rank()), &staged, sizeof(Hello),
                         balance(group, ledger, turn.number, target), group.directory.pe[target]);
}

// By one thread, once every block has read the ledger.
__device__ inline void advance_ledger(const Exchange& p, const Turn& turn, uint64_t record) {
  Ledger& ledger = p.region.ledger();
  ledger.calls = ledger.tickets[p.ticket] = turn.number;
  if (turn.record) p.context.trace->tickets[p.ticket] = record, p.context.trace->calls = record + 1;
}

// Each block adds its share to the flags. A rank that any block has given up on is left with a flag that falls short.
__device__ inline void close_by_shares(const Exchange& p, const Turn& turn, uint64_t record) {
  const Group& group = p.context.group;
  uint32_t* begun = &group.control().membership.begun_blocks;
  const uint32_t earlier = lane() == 0 ? take_number(begun) : 0;  // The answer travels while the workers send.
  Door::leave();
  fence_release();  // This block's data has reached the peers before its share does.
  if (turn.ranks.has(lane())) add_share(group, p.region.ledger(), turn.number, lane());
  if (lane() == 0 && earlier == gridDim.x - 1) *begun = 0, advance_ledger(p, turn, record);
}

// The last block to finish sets the flags. That takes a round trip to memory longer, but needs no atomics on a peer.
__device__ inline void close_by_last_block(const Exchange& p, const Turn& turn, const ReturnList& answered,
                                           uint64_t record) {
  const Group& group = p.context.group;
  uint64_t* finished = &group.control().membership.finished_blocks;
  // The high half counts the blocks that gave up on a rank, which then does not have all of its data.
  const uint64_t ours = uint64_t{!turn.ok} << 32 | 1;

  Door::leave();
  fence_release();  // This block's data has reached the mapped peers before it is counted, and so before the flags.
  const uint64_t total = from_lane(0, lane() == 0 ? fetch_add(finished, ours) : 0) + ours;
  if (uint32_t(total) != gridDim.x) return;

  for (int band = 0; band < group.bands(); ++band) {
    const RankSet ranks =
        total >> 32 ? turn.ranks.bands[band] & still_reachable(p.context, band) : turn.ranks.bands[band];
    if (const int target = lane_rank(band); ranks.has(lane())) {
      group.is_mapped(target) ? raise_flag(group, p.region.ledger(), turn.number, target)
                              : put_hello(p, turn, hello_for(p, turn, answered, target), target);
    }
  }
  if (lane() == 0) *finished = 0, advance_ledger(p, turn, record);
}

}  // namespace detail

// The doorman's whole job in a send. A combine gives the return list that it answers.
template <bool kTraced>
__device__ void keep_send_door(const Exchange& p, Door& door, const ReturnList* answered) {
  const Group& group = p.context.group;
  const ReturnList list = answered ? *answered : ReturnList{};
  const uint64_t record = kTraced ? load_relaxed(&p.context.trace->calls) : 0;
  Stopwatch watch(p.context, kTraced, kFirstSpan, record, true);
  Turn turn = detail::await_free_phase(p, watch);
  if (kTraced) turn.record = &record_of(p.context, record);
  door.announce_turn(turn);
  for (int band = 0; blockIdx.x == 0 && band < group.bands(); ++band) {
    if (const int target = lane_rank(band); turn.ranks.has(target) && group.is_mapped(target)) {
      *group.at(target, &p.region.ledger().hello(turn.phase, group.rank())) = detail::hello_for(p, turn, list, target);
    }
  }
  if (kTraced && blockIdx.x == 0) {
    open_record(p.context, record, turn.number, p.tokens);
    turn.record->row_bytes = p.region.row_bytes + p.region.scale_words * kWordBytes;
  }
  __syncwarp();
  if (!kAcrossNodes && p.peer_atomics) {
    detail::close_by_shares(p, turn, record);
  } else {
    detail::close_by_last_block(p, turn, list, record);
  }
  if (kTraced && lane() == 0) record_end(*turn.record, kFirstSpan, false);
}

}  // namespace deep_ep
