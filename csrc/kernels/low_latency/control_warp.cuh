// The warp roles of a low-latency send or receive. The last warp of each block is the control warp, which
// waits for other ranks and signals them (send.cuh, receive.cuh). The others are worker warps, which move rows and
// issue their first loads while the control warp is still waiting.
//
// With a cold cache, one round trip to memory costs a tenth of such a kernel's time, and so does fetching a few hundred
// instructions. The control warp therefore issues all of its loads together, and rare paths are __noinline__ functions.
#pragma once

#include "device/barrier.cuh"
#include "kernels/low_latency/masks.cuh"

namespace deep_ep {

__device__ inline int workers() { return warps() - 1; }
__device__ inline bool is_worker() { return warp() < workers(); }

// What the control warp finds out about the current call and passes to the worker warps.
struct LowLatencyCall {
  uint64_t number;  // The call number, which counts dispatches and combines from 1.
  int phase;
  GroupSet ranks;      // In a send, the ranks to send to. In a receive, the ranks whose data is accepted.
  bool ok;             // False if a receive has failed, or if a send has given up on any rank.
  CallRecord* record;  // Null unless the call is traced.
};

// Passes values from the control warp to the worker warps through shared memory. A named barrier orders each write
// before its reads, and also passes on the peers' data that the control warp has acquired. Every worker warp must match
// each publish_* with exactly one await_*, even if it has no work.
//
// The last barrier of every warp is one that it waits at, so that no warp exits while its arrival is pending.
class ControlChannel {
 public:
  // Only call_kernel uses this, for the index of each share that the control warp has claimed.
  __device__ void publish_share(unsigned index) {
    if (lane() == 0) share_ = index;
    wait_at(kShare, blockDim.x);
  }
  __device__ unsigned await_share() const {
    wait_at(kShare, blockDim.x);
    return share_;
  }

  // Only a receive uses this, to let the workers start loading before the call headers have been checked. The control
  // warp does not wait at this barrier.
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

  // The block's final barrier, after which the control warp knows that the workers have issued all of their writes. All
  // warps call it in a send, and in a traced receive.
  __device__ static void leave() { wait_at(kLeave, blockDim.x); }

  // A __syncthreads for the worker warps only.
  __device__ static void sync_workers() { wait_at(kWorkers, blockDim.x - kWarpSize); }

 private:
  enum { kPhase, kCall, kLeave, kWorkers, kShare };

  unsigned share_;
  int phase_;
  LowLatencyCall call_;
};

// Waits until `ready()` is true for every rank of a rank block, with one lane for each rank, and times the wait for the
// trace. Returns the ranks that it gave up on. Called by the control warp.
template <class Ready>
__device__ RankSet await_rank_block(const Context& context, int rank_block, uint64_t& since_ns, Stopwatch& watch,
                                    Ready ready) {
  const auto give_up = [&](RankSet late) {
    watch.record_wait(lane_rank(rank_block));
    return should_give_up(context, late, lane_rank(rank_block), since_ns, WaitKind::kOpening);
  };
  const RankSet late = spin(
      context.group.everyone_in(rank_block), context.opening_nap_ns, since_ns, [&] { return watch.observe(ready()); },
      give_up);
  watch.finish_rank_block(lane_rank(rank_block));
  return late;
}

}  // namespace deep_ep
