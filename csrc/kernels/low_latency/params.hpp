// The parameter structs of the low-latency kernels, which host/low_latency.cpp plans.
//
// A dispatch or combine has two halves: a send that writes into the peers' regions, and a receive that reads this
// rank's region (halves.cuh). Each lasts a few microseconds, so every instruction before the first load is
// measurable. The host therefore precomputes whatever it can.
#pragma once

#include "kernels/context.hpp"
#include "layout/links.hpp"

namespace deep_ep {

// Splits a row into chunks of about equal size, each of which one warp or one block handles.
struct Chunking {
  int vectors;    // The length of the row, in 16-byte vectors.
  int per_chunk;  // The vectors in a chunk: a multiple of the warp size.
  Divisor chunks_per_row;

  static Chunking of(int row_bytes, int most_per_chunk) {
    const int vectors = row_bytes / kVectorBytes, chunks_per_row = ceil_div(vectors, most_per_chunk);
    return {vectors, round_up(ceil_div(vectors, chunks_per_row), kWarpSize), Divisor(chunks_per_row)};
  }
};

// The part of a send's work that one block does at a time.
struct Share {
  unsigned index, count;  // This share's number, and how many the send has.
};

// The number of vector loads that a lane has in flight when it copies or sums rows.
constexpr int kVectorsPerLane = 8;

// The threads of a block that has a control warp and `workers` worker warps.
__host__ __device__ constexpr int with_control_warp(int workers) { return (workers + 1) * kWarpSize; }

// The parameters that dispatch and combine have in common. A call's send and receive get the same values.
struct Exchange {
  Context context;
  Region region;
  Shape shape;
  Divisor ranks, local_experts, topk;
  Chunking send_chunking, receive_chunking;
  bool peer_atomics;  // Whether the GPUs support atomics on each other's memory.
  unsigned shares;    // The number of shares into which the send is divided.

  int request_id;        // Lets the receive find the call number that its send used.
  int tokens;            // The number of this rank's own tokens.
  const byte* x;         // The input rows: tokens in a dispatch, and expert outputs in a combine.
  const byte* ids;       // [tokens][topk] expert ids, int32 or int64.
  ReturnList* returns;   // Written by a dispatch, and read by its combine.
  int64_t* wait_cycles;  // [ranks], or null. The receive adds the cycles that it waited for each rank.

  // Whether the shares of a send raise the flags together, with atomics. Across nodes the last share raises them alone.
  __host__ __device__ bool uses_peer_atomics() const { return !kAcrossNodes && peer_atomics; }
};

// In the shapes below, `rows` is ranks x capacity: the most rows that one expert can receive.
struct LowLatencyDispatchParams : Exchange {
  static constexpr int kBitmapWords = 8;      // A router numbers 32 x this many tokens at a time.
  static constexpr int kMaxSendWorkers = 15;  // Warps besides the control warp.
  static constexpr int kSendBlocksPerSm = 2;
  static constexpr int kMaxReceiveWorkers = 19;

  int routers;             // How many of the send's shares, from share 0 on, are routers (dispatch_send.cuh).
  byte* out;               // [local experts][rows][row bytes]
  uint32_t* scales;        // [local experts][scale words][rows]
  int32_t* counts;         // [local experts]: the rows that each expert received.
  int32_t* source_tokens;  // [local experts][rows]: each row's token index on its source rank.
  int64_t* ranges;         // [local experts][ranks]: first row << 32 | number of rows.
  int32_t* total_counts;   // [local experts], or null. The receive adds `counts` to it.

  // A router's shared memory holds | a bitmap for each expert | a count for each expert | the number of pairs |.
  static int router_shared_bytes(int local_experts) { return kWordBytes * (local_experts * (kBitmapWords + 1) + 1); }
};

struct LowLatencyCombineParams : Exchange {
  static constexpr int kMaxSendWorkers = 16;
  static constexpr int kMaxReceiveWorkers = 31;

  unsigned most_pairs;            // The number of pairs that the return list has room for.
  unsigned packed_rows;           // Across nodes, the rows at the start of the staging area that packs use.
  unsigned staged_rows_per_warp;  // How many of the area's other rows each worker warp owns.
  const float* weights;           // [tokens][topk]
  byte* out;                      // [tokens][row bytes]
};

struct CleanParams {
  Context context;
  LowLatencyState* state;
};

struct MaskParams {
  Context context;
  LowLatencyState* state;
  GroupSet mask, unmask;  // The ranks to mask and to unmask.
  int32_t* status;        // [ranks], or null. Receives 1 for each rank that was masked before this update, else 0.
};

}  // namespace deep_ep
