// The control warp's part of a low-latency receive, for both dispatch and combine. It waits for every unmasked rank's
// flag for this call, checks the call headers, and tells the worker warps which ranks' data to accept.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

namespace detail {

// Which ranks of one rank block a receive accepts data from, or that the receive has failed.
//
// Each thread block waits on its own. If a flag arrives just as the time-out expires, they could disagree on whether to
// accept that rank, and so on where every later row belongs. The first to finish waiting therefore stores its decision
// in OwnState::decisions, and all others follow it.
struct Decision {
  uint64_t word;  // | call number: 31 bits | failed: 1 bit | ranks: 32 bits |

  __device__ static Decision of(uint64_t number, bool ok, RankSet ranks) {
    return {number << 33 | (ok ? ranks.bits : uint64_t{1} << 32)};
  }
  __device__ bool is_for(uint64_t number) const { return word >> 33 == (number & 0x7fffffff); }
  __device__ bool ok() const { return !(word >> 32 & 1); }
  __device__ RankSet ranks() const { return {uint32_t(word)}; }
};

// What the control warp knows when it stops waiting for one rank block.
struct WaitResult {
  uint64_t number;  // The call number, or 0 if the region has been reset since the send.
  RankSet awaited;  // The ranks that were not masked.
  Decision seen;    // The stored decision as last read, which may still be that of an earlier call.

  // Returns this call's decision: the one that another block has stored in `word`, or else `proposal`, which it stores.
  __device__ Decision decide(uint64_t* word, Decision proposal) const {
    if (seen.is_for(number)) return seen;
    const uint64_t before = from_lane(0, lane() == 0 ? compare_and_swap(word, seen.word, proposal.word) : 0);
    return before == seen.word ? proposal : Decision{before};
  }
};

// Decides for a wait that ended before all ranks had arrived: in a time-out, a failure, a reset of the region or
// another block's decision. It proposes the ranks that did arrive.
__device__ __noinline__ inline Decision force_decision(const Exchange& p, int rank_block, WaitResult waited,
                                                       RankSet late) {
  if (waited.number == 0) return Decision::of(0, false, {});
  LowLatencyState& state = p.region.state();
  const Decision proposal = Decision::of(waited.number, !lanes_where(has_failed(p.context)), waited.awaited - late);
  const Decision decision = waited.decide(&p.context.group.own->decisions[rank_block], proposal);
  // Another block's decision may include ranks that arrived after this block stopped polling. Reading their flags again
  // acquires their data. The fence puts that read after that of the decision, and the __syncwarp extends it to all
  // lanes.
  fence_gpu();
  latest_send(state, waited.number, lane_rank(rank_block));
  __syncwarp();
  return decision;
}

// Adds to the caller's statistics of how long each rank was waited for. Only block 0 counts.
__device__ __noinline__ inline void add_wait_cycles(const Exchange& p, int rank_block, RankSet awaited,
                                                    int64_t cycles) {
  if (blockIdx.x == 0 && awaited.has(lane())) p.wait_cycles[lane_rank(rank_block)] += cycles;
}

// Waits until every unmasked rank of a rank block has raised its flag for this call. It stops sooner if the mode has
// failed, the time-out has expired, or another block has already decided. In every case, the warp has then acquired the
// data of all ranks that the decision can include. `start` is the clock64() value that wait statistics count from.
__device__ inline WaitResult await_senders(const Exchange& p, int rank_block, int64_t start, uint64_t& since_ns,
                                           Stopwatch& watch) {
  const Group& group = p.context.group;
  LowLatencyState& state = p.region.state();
  const int source = lane_rank(rank_block);
  // The phase is not known until the call number has been loaded, so this prefetches the call headers of all three.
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
    decision = load_relaxed(&p.context.group.own->decisions[rank_block]);
    const uint64_t sent = latest_send(state, number, source);
    if (!arrived) end = clock64();
    arrived = sent >= number;
    return arrived | masked.has(lane()) | (failed != 0) | Decision{decision}.is_for(number);
  });

  WaitResult waited{number, group.everyone_in(rank_block) - from_lane(0, masked), {from_lane(0, decision)}};
  if (p.wait_cycles) add_wait_cycles(p, rank_block, waited.awaited, end - start);
  if (lanes_where(failed != 0 || number == 0 || (waited.awaited.has(lane()) && !arrived)))
    waited.seen = force_decision(p, rank_block, waited, late);
  return waited;
}

// Handles ranks that sent nothing (`absent`) or made a different call (`disagreeing`), and returns whether the receive
// can continue. It can if ranks are only absent and `context.shrink` is set, in which case they are masked.
__device__ __noinline__ inline bool mask_or_fail(const Context& context, int rank_block, RankSet absent,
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

// Obtains the decision for one rank block, checks the senders' call headers, and updates `call.ranks` and `call.ok`.
// `route` is the dispatch id that the headers should carry in a combine, and 0 in a dispatch.
__device__ inline void check_senders(const Exchange& p, int rank_block, const WaitResult& waited, uint64_t route,
                                     LowLatencyCall& call) {
  LowLatencyState& state = p.region.state();
  const CallHeader* headers = state.rank_blocks[rank_block].header[call.phase];
  const CallHeader header = headers[lane()];
  const Decision decision =
      waited.decide(&p.context.group.own->decisions[rank_block], Decision::of(call.number, true, waited.awaited));

  // A sender that had this rank masked during this call may have raised a later flag, but wrote no header for this
  // call.
  const RankSet present = decision.ranks() & RankSet{lanes_where(header.call == call.number)};
  const bool agrees = header.signature == p.context.signature && (header.route == route || header.route == 0);
  const RankSet absent = waited.awaited - present, disagreeing = present - RankSet{lanes_where(agrees)};
  call.ok &= decision.ok();
  if (call.ok && (absent.any() || disagreeing.any()))
    call.ok = mask_or_fail(p.context, rank_block, absent, disagreeing, headers);

  // In a combine, a sender whose dispatch dropped this rank's tokens sends route 0, and has no rows to return.
  call.ranks.rank_blocks[rank_block] = present & RankSet{lanes_where(header.route == route)};
}

}  // namespace detail

// Everything that the control warp does in a receive. It publishes the phase as soon as the waits end, so that the
// workers' first loads overlap with the check of the call headers. A combine passes its return list, and a dispatch
// passes null.
template <bool kTraced>
__device__ void control_receive(const Exchange& p, ControlChannel& channel, const ReturnList* returns) {
  const uint64_t route = returns ? returns->id : 0;
  const int rank_blocks = p.context.group.rank_blocks();
  const int64_t start = clock64();
  uint64_t since_ns = 0;
  const uint64_t record_number = kTraced ? load_relaxed(&p.context.trace->number_by_request[p.request_id]) : 0;
  Stopwatch watch(p.context, kTraced && blockIdx.x == 0, kSecondSpan, record_number, true);
  detail::WaitResult waited[kRankBlocks];
  for (int rank_block = 0; rank_block < rank_blocks; ++rank_block)
    waited[rank_block] = detail::await_senders(p, rank_block, start, since_ns, watch);
  acquire_puts(p.context.group);

  LowLatencyCall call{waited[0].number, int(waited[0].number % kPhases), {}, true};
  channel.publish_phase(call.phase);
  for (int rank_block = 0; rank_block < rank_blocks; ++rank_block)
    detail::check_senders(p, rank_block, waited[rank_block], route, call);
  if (!call.ok) call.ranks = {};
  if (kTraced) call.record = &record_of(p.context, record_number);
  channel.publish_call(call);
  if (!kTraced) return;
  ControlChannel::leave();  // The span ends only when the workers have finished.
  if (lane() == 0) record_end(*call.record, kSecondSpan, !call.ok);
}

}  // namespace deep_ep
