// The control block at the start of every window. It holds what ranks tell each other about their calls, and the
// counters that a rank keeps from one kernel to the next.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

constexpr int kMaxSlots = 2048;  // The most slots that a ring or a link can have.
// To make a route, ranks exchange bitmaps with one bit for each token, in rounds of this many 32-bit words.
constexpr int kBitmapWords = 128;

// A call's operation and sizes, on which all ranks must agree. Python defines the words, and the kernels compare them.
struct Signature {
  static constexpr int kWords = 10;
  int32_t words[kWords];

  __host__ __device__ bool operator==(const Signature& other) const {
    int32_t differences = 0;
    for (int i = 0; i < kWords; ++i) differences |= words[i] ^ other.words[i];
    return differences == 0;
  }
};

// What a rank sends to every peer at the start of a call, so that each can check that they are making the same call.
struct alignas(kVectorBytes) CallHeader {
  Signature signature;
  uint64_t call;   // The call number. In normal mode every kernel with a handshake counts as a call.
  uint64_t route;  // The number of the call that made the route in use, or 0 if there is none.
  int32_t slots;   // The number of slots in the ring, or 0 if the kernel uses no ring.
  int32_t tokens;  // The sender's number of tokens. Ranks need not agree on it.
};

// How many tokens one source is about to dispatch, as it tells one receiver.
struct TokenCounts {
  int32_t has_bad_input;  // Whether the source has found invalid expert ids among these tokens.
  int32_t entries;        // Across nodes only: the entries that the source adds to its gateway on the receiver's node.
  // The source's tokens for each rank of the group, followed by its tokens for each of the receiver's experts.
  int32_t counts[kMaxRanks + kMaxLocalExperts];

  __host__ __device__ int32_t* per_rank() { return counts; }
  __host__ __device__ int32_t* per_expert(int ranks) { return counts + ranks; }
};

// What opens a normal-mode kernel. Only the count kernel, which begins a route, fills in `counts`.
struct Handshake {
  CallHeader header;
  TokenCounts counts;

  // The size of the part that is in use, which is all that a put has to carry.
  __host__ __device__ static int bytes_with_counts(int ranks, int local_experts) {
    return round_up<int>(sizeof(CallHeader) + sizeof(int32_t) * (2 + ranks + local_experts), kVectorBytes);
  }
};

// Counters that only the kernels of the window's own rank touch. They live on the device, so that a replayed CUDA graph
// continues from wherever the previous call left off.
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

// Whether a mode has failed. Normal mode and low-latency mode each have their own.
struct Health {
  static constexpr uint32_t kFailed = 0xfa11ed;

  // 0 or kFailed. Any other value means that the caller has overwritten the low-latency region.
  uint32_t failed;
  // The failure signal of each peer (kernels/failure.cuh), or 0 if it has sent none.
  GroupFlags peer_failures;
};

// Which ranks take part in low-latency calls. This state must survive the zeroing of the low-latency region, so it lies
// outside the region.
struct MaskState {
  GroupSet masked;  // The ranks that this rank neither sends to nor waits for.
  // A send counts its blocks in one of these two, to find the last one (kernels/low_latency/send.cuh).
  uint32_t begun_blocks;
  uint64_t finished_blocks;

  // Unlike other flags, the ones below do not grow: they are 0 or 1.
  GroupFlags evicted;           // Set by a peer that has masked this rank, which must then stop writing to it.
  GroupFlags cleaning, zeroed;  // The barriers before and after a clean zeroes the state. The waiter clears them.
};

// Signs of life from ranks that are waiting for others (kernels/heartbeat.cuh). Both modes share them.
struct Heartbeats {
  GroupFlags latest;            // Written by each peer. The value only has to differ from its previous one.
  uint64_t seen[kMaxRanks];     // The last value that this rank has seen from each peer.
  uint64_t seen_ns[kMaxRanks];  // When it first saw that value, by this GPU's clock.
  uint64_t sent_ns;             // When this rank last sent one.
};

// Peers write the flags, handshakes and bitmaps below, and the window's own rank reads them. Flags and handshakes are
// indexed by the rank that writes them.
struct Control {
  Progress progress;
  Health health;  // For normal mode. Low-latency mode keeps its own in the region.
  MaskState masks;

  // A rank can be one call, or one round of bitmaps, ahead of a peer that is still reading, but never two. So these
  // buffers come in pairs, indexed by the parity of the call or round.
  GroupFlags arrived[2];  // Set to the call number once the writer's handshake is in place.
  Handshake handshakes[2][kMaxRanks];
  Flags bitmap_sent;  // Set to a round's sequence number once the writer's bitmaps are in place.
  uint32_t bitmap[2][kMaxRanks][kBitmapWords];  // By source: which of its tokens in the round come to this rank.

  // Flow control for the rings, by slot and by the local rank of the writer, which is the rank that sets the flag. A
  // value is a chunk's sequence number.
  //
  //              in a dispatch                                   in a combine
  //   filled     the chunk is in the writer's ring               the writer has stored the chunk in this rank's ring
  //   vacated    the writer has read it from this rank's ring    this rank may store the chunk in the writer's ring
  //
  // A rank also signals itself, through `vacated` in a dispatch and `filled` in a combine, so that chunks reuse a slot
  // in order even when no peer handles them.
  Flags filled[kMaxSlots];
  Flags vacated[kMaxSlots];
  // In an expanded combine: the parts of the slot that the writer has stored. Its `filled` flag publishes them.
  RankSet parts[kMaxSlots][kWarpSize];

  Heartbeats heartbeats;
};

}  // namespace deep_ep
