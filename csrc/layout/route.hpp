// A route says who gets which token. The routing kernels write it once; dispatch and combine both follow it.
//
// A rank's entries are the tokens that pass through its ring. They are all of its own, and across nodes also
// those that enter its node through it, sorted by (token, source).
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

struct alignas(kVectorBytes) RouteSummary {
  uint64_t id;              // The call that made it.
  int32_t rows;             // Received from all ranks, our own included.
  int32_t receive_entries;  // Received from other ranks' rings.
  int32_t entries;
};

// Where on our node one of our entries goes.
struct alignas(8) SendEntry {
  RankSet ranks;    // By seat.
  int32_t own_row;  // Its row in our own output, if `ranks` has us. It gets there without passing through a ring.
};

// One row from another rank's ring. Arrivals are sorted by (token, source), the order in which every rank works:
// whatever one item waits for comes earlier in that order, so the earliest unfinished item can always go on.
struct alignas(kVectorBytes) ReceiveEntry {
  int32_t entry;
  int32_t local_rank;
  int32_t row;
  int32_t source;
};

// Across nodes: where one of our own tokens goes,
struct Destinations {
  GroupSet ranks;
  RankSet nodes;
};

// and where one of our entries comes from.
struct alignas(8) EntrySource {
  int32_t token;
  int32_t link;
};

struct Route {
  int tokens;                   // Our own.
  int capacity;                 // Rows that the outputs have room for.
  int most_rows, most_entries;  // That the route itself has room for.

  RouteSummary* summary;  // Followed by a Departure, or across nodes the Destinations, of each token.
  ReceiveEntry*
      receive_entries;     // [most_rows]. Across nodes followed by a Departure, and then an Origin, for each entry.
  int32_t* rank_prefix;    // [ranks][ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
  int32_t* source_tokens;  // [most_rows]: each row's token index on its source.

  static size_t outbound_bytes(int tokens) {
    return sizeof(RouteSummary) + (kAcrossNodes ? sizeof(Destinations) : sizeof(SendEntry)) * tokens;
  }
  static size_t inbound_bytes(int rows, int entries) {
    return sizeof(ReceiveEntry) * rows + (kAcrossNodes ? sizeof(SendEntry) + sizeof(EntrySource) : 0) * entries;
  }

  __host__ __device__ bool has_room(int rows, int entries) const {
    return rows <= most_rows && entries <= most_entries;
  }
  __host__ __device__ int entries(const RouteSummary& read) const { return kAcrossNodes ? read.entries : tokens; }
  __host__ __device__ SendEntry* send_entries() const {
    return kAcrossNodes ? reinterpret_cast<SendEntry*>(receive_entries + most_rows)
                        : reinterpret_cast<SendEntry*>(summary + 1);
  }
  __host__ __device__ Destinations* destinations() const { return reinterpret_cast<Destinations*>(summary + 1); }
  __host__ __device__ EntrySource* entry_sources() const {
    return reinterpret_cast<EntrySource*>(send_entries() + most_entries);
  }
};

// One round of each source's bitmap, with the set bits numbered across all rounds.
struct Numbering {
  static constexpr int kTokens = kBitmapWords * kWarpSize;

  uint32_t bits[kMaxRanks][kBitmapWords];
  int earlier[kMaxRanks][kBitmapWords];  // Bits of the same source before this word.
};

}  // namespace deep_ep
