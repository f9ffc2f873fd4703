// The only spin on another rank.
#pragma once

#include "kernels/failure.cuh"

namespace deep_ep {

namespace detail {

// Up to a millisecond's worth. A wait of ordinary length never reads the clock, or looks for reasons to stop.
constexpr unsigned kPollsPerCheck = 1024;

}  // namespace detail

// Polls until `ready()`, which lane r answers for rank r, holds for all of `ranks`, or until `give_up(late, since_ns)`.
// Returns the ranks that are still late. The whole warp has then acquired whatever `ready` did.
template <unsigned kNapNs = 0, class Ready, class GiveUp>
__device__ RankSet spin(RankSet ranks, Ready ready, GiveUp give_up) {
  RankSet late;
  uint64_t since_ns = 0;
#pragma unroll 1
  for (unsigned polls = 1; (late = ranks - RankSet{lanes_where(ready())}).any(); ++polls) {
    if constexpr (kNapNs != 0) __nanosleep(kNapNs);
    if (polls % detail::kPollsPerCheck != 0) continue;
    if (since_ns == 0) since_ns = now_ns();
    if (give_up(late, since_ns)) break;
  }
  __syncwarp();
  return late;
}

__device__ inline bool has_passed(uint64_t since_ns, uint64_t limit_ns) {
  return lanes_where(now_ns() - since_ns > limit_ns);
}

// The usual `give_up`. When it says yes the buffer has failed, unless `late` have timed out and are to be masked.
__device__ __noinline__ inline bool should_give_up(const Context& context, RankSet late, uint64_t since_ns) {
  const int rank = context.peers.rank;
  if (lanes_where(has_failed(context))) return true;

  // A warp that waits only for its own rank is behind one that waits for a peer, and that one knows whom to name.
  const bool only_us = !late.without(rank).any();
  const uint64_t notice = load_acquire(&context.health->gave_up.from[lane()]);
  if (const unsigned reporters = lanes_where(notice != 0)) {
    fail(context, Notice::unpack(from_lane(lowest_bit(reporters), notice)), lowest_bit(reporters));
  } else if (lanes_where(lane() == 0 && load_relaxed(&context.failure->abandon))) {
    fail_and_tell(context, {Cause::kAbandoned});
  } else if (!has_passed(since_ns, only_us ? 2 * context.timeout_ns : context.timeout_ns)) {
    return false;
  } else if (!context.shrink) {
    fail_and_tell(context, {Cause::kTimeout, only_us ? late : late.without(rank)});
  }
  return true;
}

// Waits until each rank in `ranks` has set its word of `flags` to `target` or more. The warp then sees whatever they
// published with it. Returns false if the buffer has failed instead; the caller must then signal nothing more.
[[nodiscard]] __device__ inline bool wait(const Context& context, const Flags& flags, RankSet ranks, uint64_t target) {
  constexpr unsigned kNapNs = 200;  // Leaves the memory system to the warps that have work.
  const auto ready = [&] { return ranks.has(lane()) && load_acquire(&flags.from[lane()]) >= target; };
  const auto give_up = [&](RankSet late, uint64_t since_ns) { return should_give_up(context, late, since_ns); };
  return !spin<kNapNs>(ranks, ready, give_up).any();
}

}  // namespace deep_ep
