// The signal warp of dispatch_kernel and combine_kernel, which sets the `filled` flags on behalf of its block's
// producers.
//
// A flag may be set only after a system-wide fence. An SM completes about two such fences per microsecond, and a
// producer's stage would be idle while the producer waited for one. So each producer submits a signal request in shared
// memory instead. The signal warp collects all pending requests, makes one fence for all of them, and sets the flags.
#pragma once

#include "device/copy.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// The signal requests of one block, in shared memory. It holds one request for each producer, and producer i must be
// warp i of the block.
class SignalQueue {
 public:
  // Called by the whole block, which must pass a __syncthreads before it uses the queue.
  __device__ void clear() {
    if (threadIdx.x < kWarpSize) requests_[threadIdx.x] = kEmpty;
  }

  // Asks for `filled` to be set on the local ranks `to`, which must not be empty. Called by a producer warp whose
  // stores have completed. The request releases those stores to the signal warp, so that its fence covers them.
  __device__ void submit(unsigned chunk_index, RankSet to) { submit(uint64_t{chunk_index} << 32 | to.bits); }
  // Tells the signal warp that the calling producer has no more requests.
  __device__ void close() { submit(kClosed); }

  // The main loop of the signal warp. Lane i serves producer i, and the loop ends when all producers have closed.
  __device__ void run_signal_warp(const Transfer& p, const Call& call, int producers) {
    const Peers& peers = p.context.group.peers;
    for (bool serving = lane() < producers; lanes_where(serving);) {
      const uint64_t request = serving ? swap_and_acquire_block(&requests_[lane()], kEmpty) : kEmpty;
      serving &= request != kClosed;

      RankSet to{uint32_t(request)};
      if (!lanes_where(to.any())) {
        __nanosleep(kSleepNs);
        continue;
      }
      fence_release();  // A peer that sees a flag must also see the stores of the producer that requested it.
      const unsigned chunk_index = request >> 32;
      while (to.any()) {
        signal_rank(peers, peers.control().filled[p.ring.slot_of(chunk_index)], pop(to),
                    call.sequence_number(chunk_index));
      }
    }
  }

 private:
  // A request has the chunk index in its high half and a nonempty set of ranks in its low half, so it never equals
  // either of these values.
  static constexpr uint64_t kEmpty = 0, kClosed = uint64_t{1} << 32;
  static constexpr unsigned kSleepNs = 100;

  __device__ void submit(uint64_t request) {
    uint64_t* own_request = &requests_[warp()];
    // Wait until the previous request has been taken. This needs no time-out, because the signal warp never blocks.
    while (lane() == 0 && release_if_equal_block(own_request, kEmpty, request) != kEmpty) {
    }
    __syncwarp();
  }

  uint64_t requests_[kWarpSize];
};

// A producer warp's signal request that has not been submitted yet. The request for one packet is held back until the
// load of the next has started, so that the latencies of the store and the load overlap. The producer must call flush()
// before any wait for a peer, because that peer may be waiting for the signal.
class PendingSignal {
 public:
  __device__ explicit PendingSignal(SignalQueue& signals) : signals_(signals) {}

  __device__ ~PendingSignal() {
    flush();
    signals_.close();
  }

  // Records the request for a packet whose store has just started. The previous request must have been flushed.
  __device__ void add(unsigned chunk_index, RankSet to) { chunk_index_ = chunk_index, to_ = to; }

  // If a request is pending, waits for the warp's stores to complete and then submits it.
  __device__ void flush() {
    if (!to_.any()) return;
    await_writes();
    signals_.submit(chunk_index_, to_);
    to_ = {};
  }

 private:
  SignalQueue& signals_;
  unsigned chunk_index_ = 0;
  RankSet to_{};
};

}  // namespace deep_ep
