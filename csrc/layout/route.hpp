// A route says which ranks get each token, and in which output rows. The route kernel writes it once, and
// dispatch and combine both follow it.
//
// A rank's entries are the tokens that pass through its ring. On one node they are exactly its own tokens. Across nodes
// they also include the tokens that enter its node with it as their gateway, and are sorted by (token, source).
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

// A route's totals on this rank.
struct alignas(kVectorBytes) RouteSummary {
  uint64_t id;              // The number of the call that made the route.
  int32_t most_tokens;      // The largest number of tokens on any rank.
  int32_t rows;             // The tokens received from all ranks, including this one.
  int32_t receive_entries;  // How many of those come through another rank's ring.
  int32_t entries;          // Across nodes only: the entries of this rank's ring.
  // Whether the first dispatch has a handshake of its own, on which all ranks agree. The route's is enough, unless on
  // some rank the host waits for the counts, the rows do not fit, or the call is traced. The second handshake then
  // names a rank that is late or has failed, and is the wait that a trace times.
  bool dispatch_shakes_hands;
};

// Where one of this rank's entries goes within the node.
struct alignas(8) SendEntry {
  RankSet ranks;  // The destinations, by local rank.
  // The entry's row in this rank's own output, if `ranks` includes this rank. That copy bypasses the ring.
  int32_t own_row;
};

// One row that this rank receives through another rank's ring.
//
// Receive entries are sorted by (token, source), and every rank works in that order. This prevents deadlock: whatever
// an item waits for comes earlier in the order, so the earliest unfinished item can always go on.
struct alignas(kVectorBytes) ReceiveEntry {
  int32_t entry;       // The token's entry in that ring.
  int32_t local_rank;  // The ring's owner.
  int32_t row;         // The token's compact row in this rank's output.
  int32_t source;      // The rank that dispatched the token.
};

// Across nodes only: the ranks and nodes that one of this rank's own tokens goes to.
struct Destinations {
  GroupSet ranks;
  RankSet nodes;
};

// Across nodes only: which of 64 consecutive tokens of a source enter one node. The first of them is a multiple of 64.
// Every token counts as entering its source's own node.
struct TokenMask {
  static constexpr int kTokens = 64;

  uint64_t bits;
};

// Across nodes only: where one of this rank's entries comes from.
struct alignas(8) EntrySource {
  int32_t token;     // The token's index on its source.
  int32_t link;      // The source's link on this rank.
  TokenMask nearby;  // The source's tokens around this one that enter this node.
};

// A view of a route's arrays, which host/route_arrays.hpp places. The size of the outbound ones follows from the number
// of tokens. The size of the inbound ones depends on how many tokens arrive.
//
//               one node                                across nodes
//   outbound    | RouteSummary | SendEntry[tokens] |    | RouteSummary | TokenMask[tokens / 64][32 nodes] |
//                                                         Destinations[tokens] |
//   inbound     | ReceiveEntry[most_rows] |             | ReceiveEntry[most_rows] | SendEntry[most_entries] |
//                                                         EntrySource[most_entries] |
struct Route {
  int tokens;                   // The number of tokens that this rank dispatches.
  int output_rows;              // The compact rows that the outputs have room for.
  int most_rows, most_entries;  // The rows and entries that the route's own arrays have room for.

  RouteSummary* summary;          // The first of the outbound arrays.
  ReceiveEntry* receive_entries;  // The first of the inbound arrays.
  int32_t* rank_prefix;           // [ranks][ranks]: element (i, j) counts the tokens that ranks 0 to i send to rank j.
  int32_t* source_tokens;         // [most_rows]: each row's token index on its source.

  static size_t outbound_bytes(int tokens) {
    if (!kAcrossNodes) return sizeof(RouteSummary) + sizeof(SendEntry) * tokens;
    return sizeof(RouteSummary) + sizeof(TokenMask) * kWarpSize * ceil_div(tokens, TokenMask::kTokens) +
           sizeof(Destinations) * tokens;
  }
  static size_t inbound_bytes(int rows, int entries) {
    return sizeof(ReceiveEntry) * rows + (kAcrossNodes ? sizeof(SendEntry) + sizeof(EntrySource) : 0) * entries;
  }

  __host__ __device__ bool has_room(int rows, int entries) const {
    return rows <= most_rows && entries <= most_entries;
  }
  // The number of this rank's entries. `read` is the kernel's copy of `*summary`.
  __host__ __device__ int entries(const RouteSummary& read) const { return kAcrossNodes ? read.entries : tokens; }
  // The index that a received token has on its source, given its compact row here and its entry.
  __host__ __device__ int source_token(int row, int entry) const { return kAcrossNodes ? source_tokens[row] : entry; }
  __host__ __device__ SendEntry* send_entries() const {
    return kAcrossNodes ? reinterpret_cast<SendEntry*>(receive_entries + most_rows)
                        : reinterpret_cast<SendEntry*>(summary + 1);
  }
  // The masks that include one of this rank's own tokens, by node.
  __host__ __device__ TokenMask* masks_around(unsigned token) const {
    return reinterpret_cast<TokenMask*>(summary + 1) + size_t{token / TokenMask::kTokens} * kWarpSize;
  }
  __host__ __device__ Destinations* destinations() const {
    return reinterpret_cast<Destinations*>(masks_around(tokens + TokenMask::kTokens - 1));
  }
  __host__ __device__ EntrySource* entry_sources() const {
    return reinterpret_cast<EntrySource*>(send_entries() + most_entries);
  }
};

// The route kernel's working state: the current round of each source's bitmap, with prefix sums that give every set bit
// its ordinal among all of that source's set bits.
struct Numbering {
  static constexpr int kTokens = kBitmapWords * kWarpSize;  // The tokens that one round covers.

  uint32_t bits[kMaxRanks][kBitmapWords];
  int earlier[kMaxRanks][kBitmapWords];  // The source's set bits before this word, including those of earlier rounds.
};

}  // namespace deep_ep
