// The only spin on another rank.
#pragma once

#include "kernels/failure.cuh"

namespace deep_ep {

namespace detail {

// About a millisecond's worth. A wait of ordinary length never reads the clock, or looks for reasons to stop.
constexpr unsigned kPollsPerCheck = 1024;

__device__ __noinline__ inline bool should_give_up(const Context& context, RankSet late, uint64_t since_ns) {
  const Peers& peers = context.peers;
  if (lanes_where(has_failed(peers))) return true;

  const uint64_t notice = load_acquire(&peers.control().gave_up.from[lane()]);
  const RankSet late_peers = late.without(peers.rank);
  if (const unsigned reporters = lanes_where(notice != 0)) {
    fail(context, Notice::unpack(from_lane(lowest_bit(reporters), notice)), lowest_bit(reporters));
  } else if (lanes_where(lane() == 0 && load_relaxed(&context.report->abandon))) {
    fail(context, {Cause::kAbandoned}, peers.rank);
  } else if (lanes_where(now_ns() - since_ns > context.timeout_ns) && late_peers.any()) {
    // A warp that waits only for its own rank is behind one that waits for a peer, and that one knows whom to name.
    fail(context, {Cause::kTimeout, late_peers}, peers.rank);
  } else {
    return false;
  }
  return true;
}

}  // namespace detail

// Waits until each rank in `ranks` has set its word of `flags` to `target` or more. The warp then sees whatever they
// published with it. Returns false if the buffer has failed instead; the caller must then signal nothing more.
[[nodiscard]] __device__ inline bool wait(const Context& context, const Flags& flags, RankSet ranks, uint64_t target) {
  constexpr unsigned kNapNs = 200;  // Leaves the memory system to the warps that have work.
  uint64_t since_ns = 0;
#pragma unroll 1
  for (unsigned polls = 1;; ++polls) {
    const RankSet late{lanes_where(ranks.has(lane()) && load_acquire(&flags.from[lane()]) < target)};
    if (!late.any()) break;
    __nanosleep(kNapNs);
    if (polls % detail::kPollsPerCheck != 0) continue;
    if (since_ns == 0) since_ns = now_ns();
    if (detail::should_give_up(context, late, since_ns)) return false;
  }
  __syncwarp();  // Extends each lane's acquire to the others.
  return true;
}

}  // namespace deep_ep
