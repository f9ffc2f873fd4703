// Helpers that the worker warps of low-latency dispatch and combine share.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

// The index of this warp's first work item. Consecutive items go to different blocks, so that a small batch still
// spreads over all SMs.
__device__ inline unsigned first_warp_item(Share share) { return warp() * share.count + share.index; }

// Returns the expert id in this lane's top-k column of `token`, or -1 in lanes beyond top-k. It reads int32 and int64
// ids without branching, because a load behind a branch would not overlap with the caller's other loads.
__device__ inline int64_t column_id(const Exchange& p, unsigned token) {
  const bool wide = p.shape.experts.wide;
  const unsigned at = token * p.topk + min(unsigned(lane()), p.topk - 1);
  const int32_t* words = reinterpret_cast<const int32_t*>(p.ids) + (at << wide);
  const int32_t low = words[0], high = words[wide] >> (wide ? 0 : 31);
  return int64_t(uint64_t(high) << 32 | uint32_t(low)) | -int64_t{lane() >= p.topk};
}

__device__ inline bool is_expert(const Exchange& p, int64_t id) { return uint64_t(id) < p.ranks * p.local_experts; }

// Reports an id that is neither an expert nor -1. Callers treat such an id as -1 and finish the call, so that no peer
// is left waiting.
__device__ inline void check_expert(const Exchange& p, int64_t id, int token) {
  if (!is_expert(p, id) && id != -1)
    report_bad_input(p.context, {BadInput::kNoSuchExpert, token, int(p.ranks * p.local_experts), id});
}

// If `active`, calls `visit(target)` for each of `ranks` that the call sends to. A single thread may call this.
template <class Visit>
__device__ void for_each_target(const Exchange& p, const LowLatencyCall& call, const GroupSet& ranks, bool active,
                                Visit visit) {
  for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
#pragma unroll 1
    for (RankSet left = active ? ranks.rank_blocks[rank_block] & call.ranks.rank_blocks[rank_block] : RankSet{};
         left.any();) {
      visit(rank_block * kWarpSize + pop(left));
    }
  }
}

// One chunk of a row, held in a warp's registers: up to kVectorsPerLane vectors in each lane.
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
