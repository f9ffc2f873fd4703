// How a low-latency receive begins: it waits for the flags of its own call, and settles whose data it takes.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

namespace detail {

// If a rank arrives just as time runs out, blocks could differ on whether to take its data, and so on where every later
// row belongs. So the first block to make up its mind decides for all, one band at a time.
struct Decision {
  uint64_t word;  // | call number: 31 bits | failed | ranks: 32 bits |

  __device__ static Decision of(uint64_t number, bool ok, RankSet ranks) {
    return {number << 33 | (ok ? ranks.bits : uint64_t{1} << 32)};
  }
  __device__ bool is_for(uint64_t number) const { return word >> 33 == (number & 0x7fffffff); }
  __device__ bool ok() const { return !(word >> 32 & 1); }
  __device__ RankSet ranks() const { return {uint32_t(word)}; }
};

// What the doorman knows when it stops waiting for a band.
struct Arrivals {
  uint64_t number;  // 0 if the region has been reset since the send.
  RankSet awaited;
  Decision seen;  // This call's, or an earlier one's.

  __device__ Decision settle(uint64_t* word, Decision ours) const {
    if (seen.is_for(number)) return seen;
    const uint64_t before = from_lane(0, lane() == 0 ? compare_and_swap(word, seen.word, ours.word) : 0);
    return before == seen.word ? ours : Decision{before};
  }
};

__device__ __noinline__ inline Decision settle_early(const Exchange& p, int rank_block, Arrivals arrivals,
                                                     RankSet late) {
  if (arrivals.number == 0) return Decision::of(0, false, {});
  LowLatencyState& state = p.region.state();
  const Decision ours = Decision::of(arrivals.number, !lanes_where(has_failed(p.context)), arrivals.awaited - late);
  const Decision decision = arrivals.settle(&state.decisions[rank_block], ours);
  latest_send(state, arrivals.number, lane_rank(rank_block));  // Acquires the ranks that came after we stopped looking.
  __syncwarp();
  return decision;
}

__device__ __noinline__ inline void add_wait_cycles(const Exchange& p, int rank_block, RankSet awaited,
                                                    int64_t cycles) {
  if (blockIdx.x == 0 && awaited.has(lane())) p.wait_cycles[lane_rank(rank_block)] += cycles;
}

// Afterwards the data of every rank in the band's verdict, whatever that will be, is visible.
__device__ inline Arrivals await_senders(const Exchange& p, int rank_block, int64_t start, uint64_t& since_ns,
                                         Stopwatch& watch) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  const int source = lane_rank(rank_block);
  for (int phase = 0; source < p.ranks && phase < kPhases; ++phase) prefetch_line(&state.header(phase, source));

  int64_t end = start;
  bool arrived = false;
  uint64_t number, decision;
  uint32_t failed;
  RankSet masked;
  const RankSet late = await_rank_block(p.context, rank_block, since_ns, watch, [&] {
    number = load_relaxed(&state.number_by_request[p.request_id]);
    failed = load_relaxed(&state.health.failed);
    masked = masked_in(group, rank_block);
    decision = load_relaxed(&state.decisions[rank_block]);
    const uint64_t sent = latest_send(state, number, source);
    if (!arrived) end = clock64();
    arrived = sent >= number;
    return arrived | masked.has(lane()) | (failed != 0) | Decision{decision}.is_for(number);
  });

  Arrivals arrivals{number, group.everyone_in(rank_block) - from_lane(0, masked), {from_lane(0, decision)}};
  if (p.wait_cycles) add_wait_cycles(p, rank_block, arrivals.awaited, end - start);
  if (lanes_where(failed != 0 || number == 0) || late.any())
    arrivals.seen = settle_early(p, rank_block, arrivals, late);
  return arrivals;
}

// Returns whether the call can go on without these ranks.
__device__ __noinline__ inline bool do_without(const Context& context, int rank_block, RankSet absent,
                                               RankSet disagreeing, const CallHeader* headers) {
  if (disagreeing.any()) {
    fail_by_mismatch(context, rank_block, disagreeing, headers[lowest_bit(disagreeing.bits)]);
    return false;
  }
  if (!context.shrink) {
    fail(context, {Cause::kTimeout, absent, rank_block}, context.group.rank());
  } else if (blockIdx.x == 0) {
    mask(context.group, rank_block, absent);
  }
  return context.shrink;
}

// Adds one band to `turn`. `route` is the id that every sender should have given us.
__device__ inline void check_senders(const Exchange& p, int rank_block, const Arrivals& arrivals, uint64_t route,
                                     LowLatencyCall& call) {
  LowLatencyState& state = p.region.state();
  const CallHeader* headers = state.rank_blocks[rank_block].header[call.phase];
  const CallHeader theirs = headers[lane()];
  const Decision decision =
      arrivals.settle(&state.decisions[rank_block], Decision::of(call.number, true, arrivals.awaited));

  // A rank that had us masked for this call has a later flag, but no hello for it.
  const RankSet present = decision.ranks() & RankSet{lanes_where(theirs.call == call.number)};
  const bool agrees = theirs.signature == p.context.signature && (theirs.route == route || theirs.route == 0);
  const RankSet absent = arrivals.awaited - present, disagreeing = present - RankSet{lanes_where(agrees)};
  call.ok &= decision.ok();
  if (call.ok && (absent.any() || disagreeing.any()))
    call.ok = do_without(p.context, rank_block, absent, disagreeing, headers);

  // One that dropped our tokens in the dispatch has no rows to give back.
  call.ranks.rank_blocks[rank_block] = present & RankSet{lanes_where(theirs.route == route)};
}

}  // namespace detail

// The doorman's whole job in a receive. The workers can start their loads as soon as the data is there, while it checks
// whose that is. A combine gives the return list that it answers.
template <bool kTraced>
__device__ void control_receive(const Exchange& p, ControlChannel& channel, const ReturnList* answered) {
  const uint64_t route = answered ? answered->id : 0;
  const int rank_blocks = p.context.group.rank_blocks();
  const int64_t start = clock64();
  uint64_t since_ns = 0;
  const uint64_t record = kTraced ? load_relaxed(&p.context.trace->number_by_request[p.request_id]) : 0;
  Stopwatch watch(p.context, kTraced, kSecondSpan, record, true);
  detail::Arrivals arrivals[kRankBlocks];
  for (int rank_block = 0; rank_block < rank_blocks; ++rank_block)
    arrivals[rank_block] = detail::await_senders(p, rank_block, start, since_ns, watch);

  LowLatencyCall call{arrivals[0].number, int(arrivals[0].number % kPhases), {}, true};
  channel.publish_phase(call.phase);
  for (int rank_block = 0; rank_block < rank_blocks; ++rank_block)
    detail::check_senders(p, rank_block, arrivals[rank_block], route, call);
  if (!call.ok) call.ranks = {};
  if (kTraced) call.record = &record_of(p.context, record);
  channel.publish_call(call);
  if (!kTraced) return;
  ControlChannel::leave();
  if (lane() == 0) record_end(*call.record, kSecondSpan, !call.ok);
}

}  // namespace deep_ep
