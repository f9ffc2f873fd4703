// Heartbeats, by which a rank can distinguish a frozen peer from one that is only waiting for the frozen one.
//
// Suppose that rank F freezes after its call n has reached rank A, but not rank B. B then waits for F in call n, while
// A goes on and waits for B and F in call n + 1. If A gave B no longer than B gives F, it would blame or mask a healthy
// rank. So a rank in a long wait sends heartbeats, and each one restarts its peers' time-out for that rank. A frozen
// rank sends none. Ranks that wait for each other in a circle would send them for ever, so there is an overall limit.
//
// These functions are called by a whole warp, and only in waits that are already long.
#pragma once

#include "kernels/context.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

constexpr int kHeartbeatsPerTimeout = 16;
constexpr int kMaxTimeouts = 3;  // The longest wait for a peer in time-outs, however many heartbeats it sends.

// Sends a heartbeat, if the wait that began at `since_ns` has lasted long enough and no warp of this rank has just sent
// one. `skipped` are the ranks of `rank_block` that get none. In low-latency mode, masked ranks get none either.
__device__ inline void send_heartbeat(const Context& context, uint64_t since_ns, int rank_block, RankSet skipped) {
  const Group& group = context.group;
  HeartbeatLog& heartbeats = group.own->heartbeats;
  const uint64_t now = from_lane(0, now_ns()), period = context.timeout_ns / kHeartbeatsPerTimeout;
  const uint64_t sent_ns = load_relaxed(&heartbeats.sent_ns);
  const bool is_due = lane() == 0 && now > max(since_ns, sent_ns) + period;
  if (!lanes_where(is_due && compare_and_swap(&heartbeats.sent_ns, sent_ns, now) == sent_ns)) return;

#pragma unroll 1
  for (int each = 0; each < group.rank_blocks(); ++each) {
    RankSet targets = peers_in(group, each);
    if (each == rank_block) targets = targets - skipped;
    if (context.shrink) targets = targets - RankSet{load_relaxed(&group.own->masked.rank_blocks[each].bits)};
    signal(group, group.control().heartbeats, each, targets, now);  // It announces no data, so it needs no fence.
  }
}

// Returns those of the `late` lanes whose time is up. `rank` is the rank that this lane waits for.
__device__ inline RankSet overdue(const Context& context, RankSet late, int rank, uint64_t since_ns) {
  HeartbeatLog& heartbeats = context.group.own->heartbeats;
  const uint64_t now = now_ns();
  uint64_t deadline = ~uint64_t{0};
  if (late.has(lane())) {
    // The clocks of two GPUs cannot be compared, so a heartbeat counts from when some warp here first saw it. The time
    // is released with the value, so that a warp which finds the value already seen also finds its time.
    const uint64_t latest = load_relaxed(context.group.control().heartbeats.from(rank));
    if (latest != load_acquire(&heartbeats.seen[rank])) {
      atomic_max(&heartbeats.seen_ns[rank], now);
      store_release_gpu(&heartbeats.seen[rank], latest);
    }
    const uint64_t alive_ns = max(since_ns, load_relaxed(&heartbeats.seen_ns[rank]));
    deadline = min(alive_ns + context.timeout_ns, since_ns + kMaxTimeouts * context.timeout_ns);
  }
  return {lanes_where(now > deadline)};
}

}  // namespace deep_ep
