// The SumSink template parameter of combine_kernel, which says where the sum of a chunk's rows goes. On one node it is
// ToOutput. Across nodes it is ToLinks (combine_across_nodes.cuh), which has the same members.
#pragma once

#include "device/claim.cuh"
#include "kernels/normal/load_rows.cuh"

namespace deep_ep {

// Every sum is the final result for a chunk of one of this rank's own tokens, and goes to the output tensor.
struct ToOutput {
  // The loader warp uses the following.

  // The main loop of a loader warp. It claims chunks of this rank's ring, and feeds their terms to the reducers of its
  // warp group.
  template <class Placement>
  __device__ static void load_terms(const CombineParams& p, const Call& call, TermPipeline<Placement>& pipeline,
                                    unsigned total_chunks, int warp_group) {
    for_each_claim(&p.context.group.own->progress.consumer_claims, total_chunks, warp_group, [&](unsigned chunk_index) {
      Sum sum{};
      return load_rows<Placement, ToOutput>(p, call, pipeline, chunk_index, total_chunks, sum);
    });
  }

  // Sets `sum` to where the sum for a chunk of an entry goes. A row of the output needs no such description.
  __device__ static void address(const Transfer&, unsigned /*entry*/, unsigned /*chunk_in_row*/, Sum&) {}

  // The permission to store a sum. `await` waits for it, and returns false on failure. The output always has room.
  struct Credit {
    __device__ Credit(const Transfer&, const Sum&) {}
    [[nodiscard]] __device__ bool await(const Transfer&, const Call&) const { return true; }
  };

  // Returns how many biases are added together with a chunk's rows.
  __device__ static int biases(const CombineParams& p) { return p.biases; }

  // The reducer warps use the following.

  // Whether a term was read from this rank's ring, and whether its sum goes to the output tensor.
  __device__ static bool is_from_ring(const Term&) { return true; }
  __device__ static bool is_final(const Term&) { return true; }

  // Passes each stored sum on to the warps that send it. A sum in the output needs no sending.
  struct Queue {
    __device__ Queue(const StageLayout&, int /*warp_group*/, bool /*is_first_reducer*/) {}
    __device__ void init(int /*reducers*/) const {}
    __device__ void enqueue(Sum) {}
    __device__ void close() {}
  };

  // A sink can have warps of its own in each warp group, which empty that queue. The output needs none.
  __device__ static bool is_network_warp(const WarpRoles&, int /*warp_in_group*/) { return false; }
  __device__ static void run_network_warp(const Transfer&, const Call&, const Queue&) {}
};

}  // namespace deep_ep
