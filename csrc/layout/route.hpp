// A route says who gets which token. The routing kernels write it once; dispatch and combine both follow it.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

struct alignas(kVectorBytes) RouteSummary {
  uint64_t id;       // The call that made it.
  int32_t rows;      // Received from all ranks, our own included.
  int32_t arrivals;  // Received from other ranks.
};

// Where one of our own tokens goes.
struct alignas(8) Departure {
  RankSet ranks;
  int32_t own_row;  // Its row in our own output, if `ranks` has us. It gets there without passing through a ring.
};

// One row from another rank. Arrivals are sorted by (token, source), the order in which every rank works: whatever one
// item waits for comes earlier in that order, so the earliest unfinished item can always go on.
struct alignas(kVectorBytes) Arrival {
  int32_t token;
  int32_t source;
  int32_t row;
};

struct Route {
  int tokens;    // Our own.
  int capacity;  // Rows that the outputs have room for.

  RouteSummary* summary;   // Followed by a Departure for each token.
  Arrival* arrivals;       // [capacity]
  int32_t* rank_prefix;    // [ranks][ranks]: (i, j) counts the tokens that ranks 0 to i send to rank j.
  int32_t* source_tokens;  // [capacity]: each row's token index on its source.

  static size_t outbound_bytes(int tokens) { return sizeof(RouteSummary) + sizeof(Departure) * tokens; }
  static size_t inbound_bytes(int capacity) { return sizeof(Arrival) * capacity; }

  __host__ __device__ Departure* departures() const { return reinterpret_cast<Departure*>(summary + 1); }
};

}  // namespace deep_ep
