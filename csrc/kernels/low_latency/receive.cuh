// How a low-latency receive begins: it waits for the flags of its own call, and settles whose data it takes.
#pragma once

#include "kernels/low_latency/door.cuh"

namespace deep_ep {

namespace detail {

// If a rank arrives just as time runs out, blocks could differ on whether to take its data, and so on where every later
// row belongs. So the first block to make up its mind decides for all, one band at a time.
struct Verdict {
  uint64_t word;  // | call number: 31 bits | failed | ranks: 32 bits |

  __device__ static Verdict of(uint64_t number, bool ok, RankSet ranks) {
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
  Verdict seen;  // This call's, or an earlier one's.

  __device__ Verdict settle(uint64_t* word, Verdict ours) const {
    if (seen.is_for(number)) return seen;
    const uint64_t before = from_lane(0, lane() == 0 ? compare_and_swap(word, seen.word, ours.word) : 0);
    return before == seen.word ? ours : Verdict{before};
  }
};

__device__ __noinline__ inline Verdict settle_early(const Exchange& p, int band, Arrivals arrivals, RankSet late) {
  if (arrivals.number == 0) return Verdict::of(0, false, {});
  Ledger& ledger = p.region.ledger();
  const Verdict ours = Verdict::of(arrivals.number, !lanes_where(has_failed(p.context)), arrivals.awaited - late);
  const Verdict verdict = arrivals.settle(&ledger.verdicts[band], ours);
  latest_send(ledger, arrivals.number, lane_rank(band));  // Acquires the ranks that came after we stopped looking.
  __syncwarp();
  return verdict;
}

__device__ __noinline__ inline void add_wait_cycles(const Exchange& p, int band, RankSet awaited, int64_t cycles) {
  if (blockIdx.x == 0 && awaited.has(lane())) p.wait_cycles[lane_rank(band)] += cycles;
}

// Afterwards the data of every rank in the band's verdict, whatever that will be, is visible.
__device__ inline Arrivals await_senders(const Exchange& p, int band, int64_t start, uint64_t& since_ns,
                                         Stopwatch& watch) {
  const Group& group = p.context.group;
  Ledger& ledger = p.region.ledger();
  const int source = lane_rank(band);
  for (int phase = 0; source < p.ranks && phase < kPhases; ++phase) prefetch_line(&ledger.hello(phase, source));

  int64_t end = start;
  bool arrived = false;
  uint64_t number, verdict;
  uint32_t failed;
  RankSet masked;
  const RankSet late = await_band(p.context, band, since_ns, watch, [&] {
    number = load_relaxed(&ledger.tickets[p.ticket]);
    failed = load_relaxed(&ledger.health.failed);
    masked = masked_in(group, band);
    verdict = load_relaxed(&ledger.verdicts[band]);
    const uint64_t sent = latest_send(ledger, number, source);
    if (!arrived) end = clock64();
    arrived = sent >= number;
    return arrived | masked.has(lane()) | (failed != 0) | Verdict{verdict}.is_for(number);
  });

  Arrivals arrivals{number, group.everyone_in(band) - from_lane(0, masked), {from_lane(0, verdict)}};
  if (p.wait_cycles) add_wait_cycles(p, band, arrivals.awaited, end - start);
  if (lanes_where(failed != 0 || number == 0) || late.any()) arrivals.seen = settle_early(p, band, arrivals, late);
  return arrivals;
}

// Returns whether the call can go on without these ranks.
__device__ __noinline__ inline bool do_without(const Context& context, int band, RankSet absent, RankSet disagreeing,
                                               const Hello* hellos) {
  if (disagreeing.any()) {
    fail_by_mismatch(context, band, disagreeing, hellos[lowest_bit(disagreeing.bits)]);
    return false;
  }
  if (!context.shrink) {
    fail(context, {Cause::kTimeout, absent, band}, context.group.rank());
  } else if (blockIdx.x == 0) {
    mask(context.group, band, absent);
  }
  return context.shrink;
}

// Adds one band to `turn`. `route` is the id that every sender should have given us.
__device__ inline void check_senders(const Exchange& p, int band, const Arrivals& arrivals, uint64_t route,
                                     Turn& turn) {
  Ledger& ledger = p.region.ledger();
  const Hello* hellos = ledger.bands[band].hello[turn.phase];
  const Hello theirs = hellos[lane()];
  const Verdict verdict = arrivals.settle(&ledger.verdicts[band], Verdict::of(turn.number, true, arrivals.awaited));

  // A rank that had us masked for this call has a later flag, but no hello for it.
  const RankSet present = verdict.ranks() & RankSet{lanes_where(theirs.call == turn.number)};
  const bool agrees = theirs.signature == p.context.signature && (theirs.route == route || theirs.route == 0);
  const RankSet absent = arrivals.awaited - present, disagreeing = present - RankSet{lanes_where(agrees)};
  turn.ok &= verdict.ok();
  if (turn.ok && (absent.any() || disagreeing.any()))
    turn.ok = do_without(p.context, band, absent, disagreeing, hellos);

  // One that dropped our tokens in the dispatch has no rows to give back.
  turn.ranks.bands[band] = present & RankSet{lanes_where(theirs.route == route)};
}

}  // namespace detail

// The doorman's whole job in a receive. The workers can start their loads as soon as the data is there, while it checks
// whose that is. A combine gives the return list that it answers.
template <bool kTraced>
__device__ void keep_receive_door(const Exchange& p, Door& door, const ReturnList* answered) {
  const uint64_t route = answered ? answered->id : 0;
  const int bands = p.context.group.bands();
  const int64_t start = clock64();
  uint64_t since_ns = 0;
  const uint64_t record = kTraced ? load_relaxed(&p.context.trace->tickets[p.ticket]) : 0;
  Stopwatch watch(p.context, kTraced, kSecondSpan, record, true);
  detail::Arrivals arrivals[kBands];
  for (int band = 0; band < bands; ++band) arrivals[band] = detail::await_senders(p, band, start, since_ns, watch);

  Turn turn{arrivals[0].number, int(arrivals[0].number % kPhases), {}, true};
  door.announce_phase(turn.phase);
  for (int band = 0; band < bands; ++band) detail::check_senders(p, band, arrivals[band], route, turn);
  if (!turn.ok) turn.ranks = {};
  if (kTraced) turn.record = &record_of(p.context, record);
  door.announce_turn(turn);
  if (!kTraced) return;
  Door::leave();
  if (lane() == 0) record_end(*turn.record, kSecondSpan, !turn.ok);
}

}  // namespace deep_ep
