// How a low-latency receive begins: it waits for the flags of its own call, and settles whose data it takes.
#pragma once

#include "kernels/low_latency/door.cuh"

namespace deep_ep {

namespace detail {

// If a rank arrives just as time runs out, blocks could differ on whether to take its data, and so on where every later
// row belongs. So the first block to make up its mind decides for all.
struct Verdict {
  uint64_t word;  // | call number: 31 bits | failed | ranks: 32 bits |

  __device__ static Verdict of(uint64_t number, bool ok, RankSet ranks) {
    return {number << 33 | (ok ? ranks.bits : uint64_t{1} << 32)};
  }
  __device__ bool is_for(uint64_t number) const { return word >> 33 == (number & 0x7fffffff); }
  __device__ bool ok() const { return !(word >> 32 & 1); }
  __device__ RankSet ranks() const { return {uint32_t(word)}; }
};

// What the doorman knows when it stops waiting.
struct Arrivals {
  uint64_t number;  // 0 if the region has been reset since the send.
  RankSet awaited;
  Verdict seen;  // This call's, or an earlier one's.

  __device__ Verdict settle(Ledger& ledger, Verdict ours) const {
    if (seen.is_for(number)) return seen;
    const uint64_t before = from_lane(0, lane() == 0 ? compare_and_swap(&ledger.verdict, seen.word, ours.word) : 0);
    return before == seen.word ? ours : Verdict{before};
  }
};

__device__ __noinline__ inline Verdict settle_early(const Exchange& p, Arrivals arrivals, RankSet late) {
  if (arrivals.number == 0) return Verdict::of(0, false, {});
  Ledger& ledger = p.region.ledger();
  const Verdict ours = Verdict::of(arrivals.number, !lanes_where(has_failed(p.context)), arrivals.awaited - late);
  const Verdict verdict = arrivals.settle(ledger, ours);
  load_acquire(&ledger.sent.from[lane()]);  // The verdict may have ranks that came after we stopped looking.
  __syncwarp();
  return verdict;
}

__device__ __noinline__ inline void add_wait_cycles(const Exchange& p, RankSet awaited, int64_t cycles) {
  if (blockIdx.x == 0 && awaited.has(lane())) p.wait_cycles[lane()] += cycles;
}

// Afterwards the data of every rank in the verdict, whatever that will be, is visible.
__device__ inline Arrivals await_senders(const Exchange& p) {
  const Peers& peers = p.context.peers;
  const Ledger& ledger = p.region.ledger();
  if (lane() < p.ranks) {
    for (const auto& hellos : ledger.hello) prefetch_line(&hellos[lane()]);
  }

  const int64_t start = clock64();
  int64_t end = start;
  bool arrived = false;
  uint64_t number, verdict;
  uint32_t failed;
  RankSet masked;
  const RankSet late = await_everyone(p.context, [&] {
    number = load_relaxed(&ledger.tickets[p.ticket]);
    failed = load_relaxed(&ledger.health.failed);
    masked = {load_relaxed(&peers.control().membership.masked)};
    verdict = load_relaxed(&ledger.verdict);
    const uint64_t sent = load_acquire(&ledger.sent.from[lane()]);
    if (!arrived) end = clock64();
    arrived = sent >= number;
    return arrived | masked.has(lane()) | (failed != 0) | Verdict{verdict}.is_for(number);
  });

  Arrivals arrivals{number, peers.everyone() - from_lane(0, masked), {from_lane(0, verdict)}};
  if (p.wait_cycles) add_wait_cycles(p, arrivals.awaited, end - start);
  if (lanes_where(failed != 0 || number == 0) || late.any()) arrivals.seen = settle_early(p, arrivals, late);
  return arrivals;
}

// Returns whether the call can go on without these ranks.
__device__ __noinline__ inline bool do_without(const Context& context, RankSet absent, RankSet disagreeing,
                                               const Hello* hellos) {
  if (disagreeing.any()) {
    fail_by_mismatch(context, disagreeing, hellos);
    return false;
  }
  if (!context.shrink) {
    fail(context, {Cause::kTimeout, absent}, context.peers.rank);
  } else if (blockIdx.x == 0) {
    mask(context.peers, absent);
  }
  return context.shrink;
}

// `route` is the id that every sender should have given us.
__device__ inline Turn check_senders(const Exchange& p, const Arrivals& arrivals, int phase, uint64_t route) {
  Ledger& ledger = p.region.ledger();
  const Hello theirs = ledger.hello[phase][lane()];
  const Verdict verdict = arrivals.settle(ledger, Verdict::of(arrivals.number, true, arrivals.awaited));

  // A rank that had us masked for this call has a later flag, but no hello for it.
  const RankSet present = verdict.ranks() & RankSet{lanes_where(theirs.call == arrivals.number)};
  const bool agrees = theirs.signature == p.context.signature && (theirs.route == route || theirs.route == 0);
  const RankSet absent = arrivals.awaited - present, disagreeing = present - RankSet{lanes_where(agrees)};
  bool ok = verdict.ok();
  if (ok && (absent.any() || disagreeing.any())) ok = do_without(p.context, absent, disagreeing, ledger.hello[phase]);

  // One that dropped our tokens in the dispatch has no rows to give back.
  return {arrivals.number, phase, present & RankSet{lanes_where(ok && theirs.route == route)}, ok};
}

}  // namespace detail

// The doorman's whole job in a receive. The workers can start their loads as soon as the data is there, while it checks
// whose that is. A combine gives the return list that it answers.
__device__ inline void keep_receive_door(const Exchange& p, Door& door, const ReturnList* answered) {
  const uint64_t route = answered ? answered->id : 0;
  const detail::Arrivals arrivals = detail::await_senders(p);
  const int phase = arrivals.number % kPhases;
  door.announce_phase(phase);
  door.announce_turn(detail::check_senders(p, arrivals, phase, route));
}

}  // namespace deep_ep
