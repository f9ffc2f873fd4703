// What the low-latency kernels' warps have in common.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/low_latency/params.hpp"

namespace deep_ep {

// Work is dealt to warps across blocks first, so that a small batch still spreads over all SMs.
__device__ inline unsigned first_warp_item(unsigned blocks) { return warp() * blocks + blockIdx.x; }

// The expert in this lane's column of a token, or -1. Behind a branch, its load would wait for the caller's others.
__device__ inline int64_t column_id(const Exchange& p, unsigned token) {
  const bool wide = p.shape.experts.wide;
  const unsigned at = token * p.topk + min(unsigned(lane()), p.topk - 1);
  const int32_t* words = reinterpret_cast<const int32_t*>(p.ids) + (at << wide);
  const int32_t low = words[0], high = words[wide] >> (wide ? 0 : 31);
  return int64_t(uint64_t(high) << 32 | uint32_t(low)) | -int64_t{lane() >= p.topk};
}

__device__ inline bool is_expert(const Exchange& p, int64_t id) { return uint64_t(id) < p.ranks * p.local_experts; }

__device__ inline void check_expert(const Exchange& p, int64_t id, int token) {
  if (!is_expert(p, id) && id != -1)
    report_bad_input(p.context, {BadInput::kNoSuchExpert, token, int(p.ranks * p.local_experts), id});
}

// Up to kVectorsPerLane x 32 vectors of a row, in a warp's registers.
class RowChunk {
 public:
  __device__ RowChunk(const Chunking& chunking, unsigned chunk_in_row)
      : first_(chunk_in_row * chunking.per_chunk + lane()),
        end_(min(int(chunk_in_row + 1) * chunking.per_chunk, chunking.vectors)) {}

  __device__ void load(const byte* row) {
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      if (at(i) < end_) vectors_[i] = load_vector(reinterpret_cast<const uint4*>(row) + at(i));
    }
  }

  __device__ void store(byte* row) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      if (at(i) < end_) store_vector(reinterpret_cast<uint4*>(row) + at(i), vectors_[i]);
    }
  }

 private:
  __device__ int at(int i) const { return first_ + i * kWarpSize; }

  int first_, end_;
  uint4 vectors_[kVectorsPerLane];
};

}  // namespace deep_ep
