// The only spin on another rank.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/trace.cuh"

namespace deep_ep {

namespace detail {

// Up to a millisecond's worth. A wait of ordinary length never reads the clock, or looks for reasons to stop.
constexpr unsigned kPollsPerCheck = 1024;

}  // namespace detail

// Polls until `ready()`, which each lane answers for its own rank, holds for all of `ranks`, or until `give_up(late)`.
// Returns the ranks that are still late. The whole warp has then acquired whatever `ready` did. `since_ns` starts at 0
// and is set once the wait has grown long, so that the waits for several bands can share one deadline.
template <unsigned kNapNs = 0, class Ready, class GiveUp>
__device__ RankSet spin(RankSet ranks, uint64_t& since_ns, Ready ready, GiveUp give_up) {
  RankSet late;
#pragma unroll 1
  for (unsigned polls = 1; (late = ranks - RankSet{lanes_where(ready())}).any(); ++polls) {
    network::progress();
    if constexpr (kNapNs != 0) __nanosleep(kNapNs);
    if (polls % detail::kPollsPerCheck != 0) continue;
    if (since_ns == 0) since_ns = now_ns();
    if (give_up(late)) break;
  }
  __syncwarp();
  return late;
}

__device__ inline bool has_passed(uint64_t since_ns, uint64_t limit_ns) {
  return lanes_where(now_ns() - since_ns > limit_ns);
}

namespace detail {

// Takes over the failure of any rank that has told us of one.
__device__ inline bool adopt_peer_failure(const Context& context) {
  for (int rank_block = 0; rank_block < context.group.rank_blocks(); ++rank_block) {
    const uint64_t failure_signal = load_acquire(context.health->peer_failures.from(lane_rank(rank_block)));
    if (const unsigned reporters = lanes_where(failure_signal != 0)) {
      const int first = lowest_bit(reporters);
      fail(context, FailureSignal::unpack(from_lane(first, failure_signal)), rank_block * kWarpSize + first);
      return true;
    }
  }
  return false;
}

// A notice has room for one band, so it names the late ranks in that of the first.
__device__ inline FailureSignal time_out(RankSet late, int rank) {
  const int rank_block = rank_block_of(from_lane(lowest_bit(late.bits), rank));
  const bool named = late.has(lane()) && rank_block_of(rank) == rank_block;
  return {Cause::kTimeout, {__reduce_or_sync(kAllLanes, named ? 1u << lane_of(rank) : 0)}, rank_block};
}

}  // namespace detail

// The usual `give_up`, where this lane waits for `rank`. When it says yes the buffer has failed, unless `late` have
// timed out and are to be masked.
__device__ __noinline__ inline bool should_give_up(const Context& context, RankSet late, int rank, uint64_t since_ns) {
  if (lanes_where(has_failed(context)) || detail::adopt_peer_failure(context)) return true;

  // A warp that waits only for its own rank is behind one that waits for a peer, and that one knows whom to name.
  const RankSet others = late & RankSet{lanes_where(rank != context.group.rank())};
  if (is_abandoned(context)) {
    fail_and_notify(context, {Cause::kAbandoned});
  } else if (!has_passed(since_ns, others.any() ? context.timeout_ns : 2 * context.timeout_ns)) {
    return false;
  } else if (!context.shrink) {
    fail_and_notify(context, detail::time_out(others.any() ? others : late, rank));
  }
  return true;
}

// Waits until each of `lanes` has its word of `flags` at `target` or more. The warp then sees whatever was published
// with them. Returns false if the buffer has failed instead; the caller must then signal nothing more.
template <class Watch = NoStopwatch>
[[nodiscard]] __device__ bool wait(const Context& context, const Flags& flags, RankSet lanes, uint64_t target,
                                   LaneRanks lane_ranks, Watch&& watch = {}) {
  constexpr unsigned kNapNs = 200;  // Leaves the memory system to the warps that have work.
  uint64_t since_ns = 0;
  const auto ready = [&] { return watch.saw(lanes.has(lane()) && load_acquire(&flags.from[lane()]) >= target); };
  const auto give_up = [&](RankSet late) {
    watch.note(lane_ranks.rank_at(lane()));
    return should_give_up(context, late, lane_ranks.rank_at(lane()), since_ns);
  };
  return !spin<kNapNs>(lanes, since_ns, ready, give_up).any();
}

// For ranks of our node, by seat.
[[nodiscard]] __device__ inline bool wait(const Context& context, const Flags& flags, RankSet local_ranks,
                                          uint64_t target) {
  return wait(context, flags, local_ranks, target, context.group.neighbours());
}

}  // namespace deep_ep
