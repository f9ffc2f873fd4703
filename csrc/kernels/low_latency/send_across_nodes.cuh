// The part of the low-latency send kernels that runs only across nodes. A row for a remote rank is written to the
// staging area, and crosses the network in one put.
#pragma once

#include "device/copy.cuh"
#include "kernels/low_latency/control_warp.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

// The RowSink across nodes (see row_sink.cuh).
class ToAnyRanks {
 public:
  // One block takes all chunks of a token, so that it can put the whole token.
  __device__ static unsigned chunks_per_step(const LowLatencyDispatchParams& p) {
    return p.send_chunking.chunks_per_row;
  }

  template <class TokenVector>
  __device__ static void finish_step(const LowLatencyDispatchParams& p, const LowLatencyCall& call,
                                     const TokenVector& token_vector) {
    token_vector.put(p, call);
  }

  // The host makes each chunk a whole row. Of W worker warps in the grid, warp w owns rows w, w + W, ... of the staging
  // area, so warps need not coordinate.
  __device__ void send(const LowLatencyCombineParams& p, const LowLatencyCall& call, int target, byte* return_row,
                       const byte* row, RowChunk&) {
    const Group& group = p.context.group;
    if (group.is_mapped(target)) return copy_vectors(group.at(target, return_row), row, p.region.row_bytes);
    if (rows_used_ == p.staged_rows_per_warp) {
      network::quiet();  // Earlier puts must have read this warp's rows before they are overwritten.
      rows_used_ = 0;
    }
    byte* staged = p.region.staged_row(call.phase, rows_used_++ * gridDim.x * workers() + first_warp_item(gridDim.x));
    copy_vectors(staged, row, p.region.row_bytes);
    put_counted(p, call.number, target, return_row, staged, p.region.row_bytes);
  }

 private:
  unsigned rows_used_ = 0;  // How many of this warp's rows in the staging area a put may still be reading.
};

}  // namespace deep_ep
