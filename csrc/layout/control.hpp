// The head of a window: what ranks tell each other about their calls.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

constexpr int kMaxSlots = 2048;    // In a ring.
constexpr int kBitmapWords = 128;  // Routes are exchanged 32 x this many tokens at a time.

// The operation and its sizes, on which all ranks must agree. The kernels only compare it; Python gives it its meaning.
struct Signature {
  static constexpr int kWords = 10;
  int32_t words[kWords];

  __host__ __device__ bool operator==(const Signature& other) const {
    int32_t differences = 0;
    for (int i = 0; i < kWords; ++i) differences |= words[i] ^ other.words[i];
    return differences == 0;
  }
};

// What a rank tells every peer at the start of each call.
struct alignas(kVectorBytes) CallHeader {
  Signature signature;
  uint64_t call;
  uint64_t route;  // The call that made the route in use, or 0.
  int32_t slots;   // In the ring, if any.
  int32_t tokens;  // The sender's own; the one field that may differ between ranks.
};

// How many tokens one source has for its gateway on the receiver's node, for every rank, and for each of the receiver's
// experts.
struct TokenCounts {
  int32_t entries;
  int32_t counts[kMaxRanks + kMaxLocalExperts];

  __host__ __device__ int32_t* per_rank() { return counts; }
  __host__ __device__ int32_t* per_expert(int ranks) { return counts + ranks; }
};

// Only a call that makes a route fills in the tally.
struct Handshake {
  CallHeader header;
  TokenCounts counts;

  __host__ __device__ static int bytes_with_counts(int ranks, int local_experts) {
    return round_up<int>(sizeof(CallHeader) + sizeof(int32_t) * (1 + ranks + local_experts), kVectorBytes);
  }
};

// State that only the owner's kernels touch. It lives on the device so that a replayed CUDA graph carries on from
// wherever the previous call left off.
struct Progress {
  uint64_t calls;                 // Kernels that have finished.
  uint64_t last_sequence_number;  // Flag values that they have used up.
  uint32_t blocks_done;
  uint32_t bad_inputs;  // Records begun.
  alignas(kLineBytes) uint32_t producer_claims;
  alignas(kLineBytes) uint32_t consumer_claims;
  alignas(kLineBytes) uint32_t link_claims;
};

// Whether one of the two modes has failed.
struct Health {
  static constexpr uint32_t kFailed = 0xfa11ed;

  uint32_t failed;           // 0 or kFailed. Anything else has been put there by the caller.
  GroupFlags peer_failures;  // A peer's notice that it has failed.
};

// The low-latency state that outlasts a reset, and so lies outside the region.
struct Membership {
  GroupSet masked;
  // The current send counts its blocks in one of these, as send.cuh explains.
  uint32_t begun_blocks;
  uint64_t finished_blocks;
  // Unlike other flags these are 0 or 1.
  GroupFlags evicted;           // "I have masked you."
  GroupFlags cleaning, zeroed;  // The two barriers of a clean; their waiter clears them.
};

struct Control {
  Progress progress;
  Health health;  // Of normal mode.
  Membership membership;

  // A rank can be one call (or one round of bitmaps) ahead of a peer that is still reading, but never two: hence the
  // pairs, indexed by parity.
  GroupFlags arrived[2];
  Handshake handshakes[2][kMaxRanks];
  Flags bitmap_sent;
  uint32_t bitmap[2][kMaxRanks][kBitmapWords];

  Flags filled[kMaxSlots];              // "The data that you need from me is in this slot."
  Flags vacated[kMaxSlots];             // "I no longer need this slot."
  RankSet parts[kMaxSlots][kWarpSize];  // Published by `filled` in an expanded combine: those that I have written.
};

}  // namespace deep_ep
