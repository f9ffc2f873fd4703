// In every low-latency block one warp, the doorman, deals with the other ranks while the workers' first loads are in
// flight. With a cold cache, a round trip to memory costs a tenth of such a kernel's time, and so does fetching a few
// hundred instructions. So the doorman asks for everything at once, and whatever is rare is a function of its own.
#pragma once

#include "device/barrier.cuh"
#include "kernels/low_latency/membership.cuh"

namespace deep_ep {

__device__ inline int workers() { return warps() - 1; }
__device__ inline bool is_worker() { return warp() < workers(); }

struct LowLatencyCall {
  uint64_t number;  // Of the call, from 1.
  int phase;
  GroupSet ranks;      // That we send to, or that have sent to us.
  bool ok;             // A receive has not failed; a send has not given up on anyone.
  CallRecord* record;  // Null unless the call is traced.
};

// In shared memory. Every warp's last barrier is one that it waits at, so that none exits with an arrival pending.
class ControlChannel {
 public:
  __device__ void publish_phase(int phase) {
    if (lane() == 0) phase_ = phase;
    arrive_at(kPhase, blockDim.x);
  }
  __device__ int await_phase() const {
    wait_at(kPhase, blockDim.x);
    return phase_;
  }

  __device__ void publish_call(const LowLatencyCall& call) {
    if (lane() == 0) call_ = call;
    wait_at(kCall, blockDim.x);
  }
  __device__ LowLatencyCall await_call() const {
    wait_at(kCall, blockDim.x);
    return call_;
  }

  // By all warps of a send, and of a traced receive.
  __device__ static void leave() { wait_at(kLeave, blockDim.x); }

  // A __syncthreads without the doorman.
  __device__ static void sync_workers() { wait_at(kWorkers, blockDim.x - kWarpSize); }

 private:
  enum { kPhase, kCall, kLeave, kWorkers };

  int phase_;
  LowLatencyCall call_;
};

// Returns the ranks of the band that were given up on.
template <class Ready>
__device__ RankSet await_rank_block(const Context& context, int rank_block, uint64_t& since_ns, Stopwatch& watch,
                                    Ready ready) {
  const auto give_up = [&](RankSet late) {
    watch.note(lane_rank(rank_block));
    return should_give_up(context, late, lane_rank(rank_block), since_ns);
  };
  const RankSet late =
      spin(context.group.everyone_in(rank_block), since_ns, [&] { return watch.saw(ready()); }, give_up);
  watch.lap(lane_rank(rank_block));
  return late;
}

}  // namespace deep_ep
