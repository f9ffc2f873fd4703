// The control block at the start of every window. It holds what ranks tell each other about their calls.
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
  // The rows that the source has room for, or -1 if its dispatch needs a handshake anyway (see RouteSummary).
  int32_t room;
  int32_t entries;  // Across nodes only: the entries that the source adds to its gateway on the receiver's node.
  // The source's tokens for each rank of the group, followed by its tokens for each of the receiver's experts.
  int32_t counts[kMaxRanks + kMaxLocalExperts];

  __host__ __device__ int32_t* per_rank() { return counts; }
  __host__ __device__ int32_t* per_expert(int ranks) { return counts + ranks; }
};

// What opens a normal-mode kernel. Only the route kernel fills in `counts`.
struct Handshake {
  CallHeader header;
  TokenCounts counts;

  // The size of the part that is in use, which is all that a put has to carry.
  __host__ __device__ static int bytes_with_counts(int ranks, int local_experts) {
    const int unused = kMaxRanks - ranks + kMaxLocalExperts - local_experts;
    return round_up<int>(sizeof(CallHeader) + sizeof(TokenCounts) - sizeof(int32_t) * unused, kVectorBytes);
  }
};

// Whether a mode has failed. Normal mode and low-latency mode each have their own.
struct Health {
  static constexpr uint32_t kFailed = 0xfa11ed;

  // 0 or kFailed. Any other value means that the caller has overwritten the low-latency region.
  uint32_t failed;
  // The failure signal of each peer (kernels/failure.cuh), or 0 if it has sent none.
  GroupFlags peer_failures;
};

// The flags of masks and cleans. They must survive the zeroing of the low-latency region, so they lie outside it.
// Unlike other flags they do not grow: they are 0 or 1.
struct MaskFlags {
  GroupFlags evicted;           // Set by a peer that has masked this rank, which must then stop writing to it.
  GroupFlags cleaning, zeroed;  // The barriers before and after a clean zeroes the state. The waiter clears them.
};

// Peers write the flags, handshakes and bitmaps below, and the window's own rank reads them. Flags and handshakes are
// indexed by the rank that writes them.
struct Control {
  Health health;  // For normal mode. Low-latency mode keeps its own in the region.
  MaskFlags masks;

  // A rank can be one call, or one round of bitmaps, ahead of a peer that is still reading, but never two. So these
  // buffers come in pairs, indexed by the parity of the call or round.
  GroupFlags arrived[2];  // Set to the call number once the writer's handshake is in place.
  Handshake handshakes[2][kMaxRanks];
  Flags bitmap_sent;  // Set to a round's sequence number once the writer's bitmaps are in place.
  // By source: which of its tokens in the round come to this rank. On one node, the first round has a second pair.
  uint32_t bitmap[kAcrossNodes ? 2 : 4][kMaxRanks][kBitmapWords];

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
  // For the Expanded placement: the parts of a combine's slot that the writer has stored. `filled` publishes them.
  RankSet parts[kMaxSlots][kWarpSize];

  // Signs of life from ranks that are waiting for others (kernels/heartbeat.cuh), in either mode. A value only has to
  // differ from the writer's previous one.
  GroupFlags heartbeats;
};

}  // namespace deep_ep
