// Waiting for other ranks. Any wait that does not end quickly polls in `spin`, where a time-out bounds it. A whole warp
// calls these functions, and each lane polls one rank's flag, which is always in the waiting rank's own window.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/heartbeat.cuh"
#include "kernels/trace.cuh"

namespace deep_ep {

namespace detail {

// This many polls take about a millisecond or more, so a wait of ordinary length never pays for reading the clock or
// for checking whether to give up.
constexpr unsigned kPollsPerCheck = 1024;

}  // namespace detail

// Polls until `ready()` is true in every lane of `ranks`, or until `give_up(late)` returns true. Returns the ranks that
// are still late, so an empty set means success.
//
// `since_ns` must start at 0, and is set to the time of the first `give_up` check. The caller owns it so that the waits
// for several rank blocks can share one deadline.
template <class Ready, class GiveUp>
__device__ RankSet spin(RankSet ranks, unsigned nap_ns, uint64_t& since_ns, Ready ready, GiveUp give_up) {
  RankSet late;
#pragma unroll 1
  for (unsigned polls = 1; (late = ranks - RankSet{lanes_where(ready())}).any(); ++polls) {
    network::progress();
    if (nap_ns) __nanosleep(nap_ns);
    if (polls % detail::kPollsPerCheck != 0) continue;
    if (since_ns == 0) since_ns = now_ns();
    if (give_up(late)) break;
  }
  __syncwarp();  // Makes what each lane acquired in `ready` visible to the whole warp.
  return late;
}

// Whether `limit_ns` have gone by since `since_ns`. All lanes get the same answer, although each reads the clock.
__device__ inline bool has_elapsed(uint64_t since_ns, uint64_t limit_ns) {
  return lanes_where(now_ns() - since_ns > limit_ns);
}

namespace detail {

// If a peer has sent a failure signal, fails this rank with the same cause and returns true.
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

// Builds the failure signal for a time-out, where `late` is a set of lanes and `rank` is the rank that this lane waits
// for. A signal has room for one rank block, so it names only the late ranks in the same rank block as the first.
__device__ inline FailureSignal timeout_signal(RankSet late, int rank) {
  const int rank_block = rank_block_of(from_lane(lowest_bit(late.bits), rank));
  const bool named = late.has(lane()) && rank_block_of(rank) == rank_block;
  return {Cause::kTimeout, {__reduce_or_sync(kAllLanes, named ? 1u << lane_of(rank) : 0)}, rank_block};
}

}  // namespace detail

// What a wait is for, which decides who gets this rank's heartbeats.
enum class WaitKind {
  // For peers to begin the call. The late ones get no heartbeat: if they are waiting too, then they are in a different
  // call, and both sides should time out as soon as possible.
  kOpening,
  // For a slot or for bitmaps, once all ranks are known to be in the same call. A late peer may be waiting for another
  // of this rank's warps, so all get heartbeats.
  kTransfer,
};

// The usual `give_up` for `spin`, where this lane waits for `rank`. It returns true if this rank or a peer has failed,
// the host has abandoned the call, or the time-out has expired. The mode is then marked as failed, with one exception:
// after a time-out with `context.shrink` set, the caller must mask the late ranks instead.
__device__ __noinline__ inline bool should_give_up(const Context& context, RankSet late, int rank, uint64_t since_ns,
                                                   WaitKind kind) {
  if (lanes_where(has_failed(context)) || detail::adopt_peer_failure(context)) return true;
  if (const Cause cause = abandoned_because(context); cause != Cause::kNone) {
    fail_and_tell(context, {cause});
    return true;
  }

  // A warp that waits only for its own rank is held up by another warp that waits for a peer. It gets more time than
  // that one can take, so that the error names the peer.
  const RankSet peers = late & RankSet{lanes_where(rank != context.group.rank())};
  RankSet expired = late;
  if (peers.any()) {
    // A rank that a peer has masked is the one at fault, so it does not ask the others for more time.
    const bool is_evicted =
        context.shrink && peers.has(lane()) && load_relaxed(context.group.control().masks.evicted.from(rank));
    const RankSet skipped = kind == WaitKind::kOpening ? peers : RankSet{};
    if (!lanes_where(is_evicted)) send_heartbeat(context, since_ns, rank_block_of(from_lane(0, rank)), skipped);
    expired = overdue(context, peers, rank, since_ns);
  } else if (!has_elapsed(since_ns, (kMaxTimeouts + 1) * context.timeout_ns)) {
    return false;
  }

  // The caller masks all late ranks, so with masks the wait goes on until the ones that are held up have arrived.
  if (context.shrink) return !(peers - expired).any();
  if (expired.any()) fail_and_tell(context, detail::timeout_signal(expired, rank));
  return expired.any();
}

// Waits until the flag of every lane in `lanes` is at least `target`. The loads acquire, so the warp then sees the data
// that was released before those flags. `lane_ranks` gives the rank behind each lane, for errors and traces.
//
// Returns false if it gave up, and the mode has then failed. The caller must not go on to announce stale data.
template <class Watch>
[[nodiscard]] __device__ bool wait(const Context& context, const Flags& flags, RankSet lanes, uint64_t target,
                                   LaneRanks lane_ranks, WaitKind kind, Watch&& watch) {
  uint64_t since_ns = 0;
  const auto ready = [&] { return watch.observe(lanes.has(lane()) && load_acquire(&flags.from[lane()]) >= target); };
  const auto give_up = [&](RankSet late) {
    watch.record_wait(lane_ranks.rank_at(lane()));
    return should_give_up(context, late, lane_ranks.rank_at(lane()), since_ns, kind);
  };
  const unsigned nap_ns = kind == WaitKind::kOpening ? context.opening_nap_ns : context.slot_nap_ns;
  return !spin(lanes, nap_ns, since_ns, ready, give_up).any();
}

namespace detail {

[[nodiscard]] __device__ __noinline__ inline bool keep_waiting(const Context& context, const Flags& flags,
                                                               RankSet lanes, uint64_t target, LaneRanks lane_ranks) {
  return wait(context, flags, lanes, target, lane_ranks, WaitKind::kTransfer, NoStopwatch{});
}

}  // namespace detail

// The same for WaitKind::kTransfer. Such waits are in main loops that barely fit in the instruction cache, so only the
// first kPollsPerCheck polls are inline. The time-out does not count those.
[[nodiscard]] __device__ inline bool wait(const Context& context, const Flags& flags, RankSet lanes, uint64_t target,
                                          LaneRanks lane_ranks) {
  uint64_t value = lanes.has(lane()) ? 0 : target;
#pragma unroll 1
  for (unsigned polls = 0; polls != detail::kPollsPerCheck; ++polls) {
    if (value < target) value = load_acquire(&flags.from[lane()]);
    if (!lanes_where(value < target)) return __syncwarp(), true;
    network::progress();
    __nanosleep(context.slot_nap_ns);
  }
  return detail::keep_waiting(context, flags, lanes, target, lane_ranks);
}

// Waits for ranks of this node, where lane i stands for local rank i.
[[nodiscard]] __device__ inline bool wait(const Context& context, const Flags& flags, RankSet local_ranks,
                                          uint64_t target) {
  return wait(context, flags, local_ranks, target, context.group.neighbours());
}

}  // namespace deep_ep
