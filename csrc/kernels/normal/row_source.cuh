// The RowSource template parameter of dispatch_kernel, which says where a producer warp finds the rows of its entries.
// On one node it is FromInput. Across nodes it is FromLinks (dispatch_across_nodes.cuh), which has the same members.
#pragma once

#include "device/stage.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// One chunk of one of this rank's own tokens, in the input tensor. Its methods are called by a whole producer warp.
class FromInput {
 public:
  static constexpr float kProducerCost = 1.5f;  // The time to produce a chunk, divided by that to consume one.

  // `exists` is false in the producers' extra pass through the ring, which has no chunks to read.
  __device__ FromInput(const Transfer&, unsigned /*entry*/, unsigned /*chunk_in_row*/, bool /*exists*/) {}

  // `has_arrived` returns at once whether the chunk can be loaded. `await` waits for that, and returns false on
  // failure.
  __device__ bool has_arrived(const Transfer&, const Call&) const { return true; }
  [[nodiscard]] __device__ bool await(const Transfer&, const Call&) const { return true; }

  // Starts to load the chunk's packet into shared memory.
  __device__ void load(const Transfer& p, Stage& stage, unsigned entry, unsigned chunk_in_row) const {
    stage.load_token(p.packet, p.in, entry, chunk_in_row);
  }
  // Called when the load has completed, so that the memory that held the chunk can be reused.
  __device__ void release(const Transfer&, const Call&) const {}

  // Returns the rank that owns the token.
  __device__ int source(const Transfer& p) const { return p.context.group.rank(); }

  // A row source can have warps of its own, which bring the chunks to it. The input needs none.
  __device__ static bool is_network_warp(const DispatchParams&) { return false; }
  __device__ static void run_network_warp(const DispatchParams&, const Call&) {}
};

}  // namespace deep_ep
