// What a rank keeps from one kernel to the next, and no peer touches. It is always in GPU memory, outside the window,
// because kernels update it with atomics and a window may be in host memory.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

// Normal mode's counters. They live on the device, so that a replayed CUDA graph continues from wherever the previous
// call left off.
struct Progress {
  uint64_t calls;                 // The number of the last normal-mode call that has finished.
  uint64_t last_sequence_number;  // The highest sequence number (flag value) that those calls have used up.
  uint64_t bad_input_call;        // The number of the normal-mode call that was running or next at the last bad input.
  uint32_t blocks_done;           // The blocks of the current kernel that have finished.
  uint32_t bad_inputs;            // The bad-input records that kernels have begun to write.
  // The counters from which warps claim work (device/claim.cuh), for producers, for consumers or loaders, and for a
  // dispatch's network warps. The last block of each kernel resets them.
  alignas(kLineBytes) uint32_t producer_claims;
  alignas(kLineBytes) uint32_t consumer_claims;
  alignas(kLineBytes) uint32_t link_claims;
};

// What this rank knows of its peers' heartbeats (kernels/heartbeat.cuh).
struct HeartbeatLog {
  uint64_t seen[kMaxRanks];     // The last value that this rank has seen from each peer.
  uint64_t seen_ns[kMaxRanks];  // When it first saw that value, by this GPU's clock.
  uint64_t sent_ns;             // When this rank last sent one.
};

struct OwnState {
  Progress progress;
  HeartbeatLog heartbeats;
  uint32_t failure_lock;  // Held by the thread that is marking a mode as failed.

  // The rest is for low-latency mode.
  alignas(kLineBytes) GroupSet masked;  // The ranks that this rank neither sends to nor waits for.
  // A send counts its shares in one of these two, to find the last one (kernels/low_latency/send.cuh).
  uint32_t begun_shares;
  uint64_t finished_shares;
  uint64_t decisions[kRankBlocks];  // The ranks whose data the latest receive accepted.
  // For a call that is one kernel (kernels/low_latency/halves.cuh). Both are 0 between calls.
  alignas(kLineBytes) uint32_t claimed_shares;
  alignas(kLineBytes) uint32_t sent_shares;
};

}  // namespace deep_ep
