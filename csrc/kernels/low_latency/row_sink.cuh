// The RowSink template parameter of the two send kernels, which says how a row gets into its target's region. On one
// node it is ToMappedRanks. Across nodes it is ToAnyRanks (send_across_nodes.cuh), which has the same members.
#pragma once

#include "kernels/low_latency/control_warp.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

// Every target's window is mapped, so worker warps store each chunk straight into it.
struct ToMappedRanks {
  // For a dispatch: the number of consecutive chunks that one block sends.
  __device__ static unsigned chunks_per_step(const LowLatencyDispatchParams&) { return 1; }

  // For a dispatch: called by all worker warps of a block when they have pushed those chunks.
  template <class TokenVector>
  __device__ static void finish_step(const LowLatencyDispatchParams&, const LowLatencyCall&, const TokenVector&) {}

  // For a combine: sends one chunk of `row` to `return_row` on `target`. Each worker warp has its own sink, and calls
  // this as a whole warp.
  __device__ void send(const LowLatencyCombineParams& p, const LowLatencyCall&, int target, byte* return_row,
                       const byte* row, RowChunk& chunk) {
    chunk.load(row);
    chunk.store(p.context.group.at(target, return_row));
  }
};

}  // namespace deep_ep
