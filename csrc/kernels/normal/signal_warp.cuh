// Tells peers which slots have been filled, without holding up the warps that fill them.
//
// A flag may be set only behind a system-wide fence, of which an SM completes about two per microsecond, and a
// producer's stage would sit idle while it queued for one. So producers leave a note for their block's herald: a warp
// that collects all notes, makes one fence for the lot, and sets the flags.
#pragma once

#include "device/copy.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// In shared memory: one word for each producer, which is warp 0, 1, 2, ... of the block.
class SignalQueue {
 public:
  // By the block, before a __syncthreads.
  __device__ void clear() {
    if (threadIdx.x < kWarpSize) notes_[threadIdx.x] = kEmpty;
  }

  // The warp's stores must have completed: they are released to the herald, whose fence then covers them.
  __device__ void post(unsigned chunk_index, RankSet to) { post(uint64_t{chunk_index} << 32 | to.bits); }
  __device__ void close() { post(kClosed); }

  // The herald's whole job. Lane i serves producer i.
  __device__ void run_signal_warp(const Transfer& p, const Call& call, int producers) {
    const Peers& peers = p.context.group.peers;
    for (bool serving = lane() < producers; lanes_where(serving);) {
      const uint64_t note = serving ? swap_and_acquire_block(&notes_[lane()], kEmpty) : kEmpty;
      serving &= note != kClosed;

      RankSet to{uint32_t(note)};
      if (!lanes_where(to.any())) {
        __nanosleep(kNapNs);
        continue;
      }
      fence_release();  // Covers the producers' stores, which their notes released to us.
      const unsigned chunk_index = note >> 32;
      while (to.any()) {
        signal_rank(peers, peers.control().filled[p.ring.slot_of(chunk_index)], pop(to),
                    call.sequence_number(chunk_index));
      }
    }
  }

 private:
  // Real notes have ranks in their low half.
  static constexpr uint64_t kEmpty = 0, kClosed = uint64_t{1} << 32;
  static constexpr unsigned kNapNs = 100;

  __device__ void post(uint64_t note) {
    uint64_t* ours = &notes_[warp()];
    // Bounded: the herald never waits for anything.
    while (lane() == 0 && release_if_equal_block(ours, kEmpty, note) != kEmpty) {
    }
    __syncwarp();
  }

  uint64_t notes_[kWarpSize];
};

// A producer's side. Its note for one packet is put off until the next packet's load has started, which hides the
// store's latency behind the load's. But it must go out before any wait for a peer, who may be waiting for it.
class PendingSignal {
 public:
  __device__ explicit PendingSignal(SignalQueue& signals) : signals_(signals) {}

  __device__ ~PendingSignal() {
    flush();
    signals_.close();
  }

  __device__ void add(unsigned chunk_index, RankSet to) { chunk_index_ = chunk_index, to_ = to; }

  __device__ void flush() {
    if (!to_.any()) return;
    await_writes();
    signals_.post(chunk_index_, to_);
    to_ = {};
  }

 private:
  SignalQueue& signals_;
  unsigned chunk_index_ = 0;
  RankSet to_{};
};

}  // namespace deep_ep
