// Each low-latency kernel's one parameter. These kernels last a few microseconds, in which every instruction before the
// first load shows, so the host works out whatever it can.
#pragma once

#include "kernels/context.hpp"
#include "layout/links.hpp"

namespace deep_ep {

// A row of `vectors` cut into even pieces, one for each warp or block that works on it.
struct Chunking {
  int vectors;
  int per_chunk;  // A multiple of the warp size.
  Divisor chunks_per_row;

  static Chunking of(int row_bytes, int most_per_chunk) {
    const int vectors = row_bytes / kVectorBytes, chunks_per_row = ceil_div(vectors, most_per_chunk);
    return {vectors, round_up(ceil_div(vectors, chunks_per_row), kWarpSize), Divisor(chunks_per_row)};
  }
};

// What a lane has in flight when it copies or sums rows.
constexpr int kVectorsPerLane = 8;

// The send and the receive of a call get the same parameters.
struct Exchange {
  Context context;
  Region region;
  Shape shape;
  Divisor ranks, local_experts, topk;
  Chunking send_chunking, receive_chunking;
  bool peer_atomics;

  int request_id;
  int tokens;
  const byte* x;
  const byte* ids;  // [tokens][topk]
  ReturnList* returns;
  int64_t* wait_cycles;  // [ranks], added to; or null
};

// "Rows" below is ranks x capacity, the room that each expert has.
struct LowLatencyDispatchParams : Exchange {
  static constexpr int kBitmapWords = 8;      // Tokens are numbered 32 x this many at a time.
  static constexpr int kMaxSendWorkers = 15;  // Warps, not counting the doorman. Two such blocks fit an SM.
  static constexpr int kMaxReceiveWorkers = 19;

  int routers;             // The send's first blocks.
  byte* out;               // [local experts][rows][row]
  uint32_t* scales;        // [local experts][scale words][rows]
  int32_t* counts;         // [local experts]
  int32_t* source_tokens;  // [local experts][rows]
  int64_t* ranges;         // [local experts][ranks]: first row << 32 | count
  int32_t* total_counts;   // [local experts], added to; or null

  // | bitmap of each expert | count of each expert | count of pairs |
  static int router_shared_bytes(int local_experts) { return kWordBytes * (local_experts * (kBitmapWords + 1) + 1); }
};

struct LowLatencyCombineParams : Exchange {
  static constexpr int kMaxSendWorkers = 16;
  static constexpr int kMaxReceiveWorkers = 31;

  unsigned most_entries;  // That the return list has room for.
  unsigned staged_laps;   // Rows that each warp can stage before it has to reuse one.
  const float* weights;   // [tokens][topk]
  byte* out;              // [tokens][row]
};

struct CleanParams {
  Context context;
  LowLatencyState* state;
};

struct MaskParams {
  Context context;
  LowLatencyState* state;
  GroupSet mask, unmask;
  int32_t* status;  // [ranks], or null
};

}  // namespace deep_ep
