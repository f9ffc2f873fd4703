// Sets of ranks, and the flags through which ranks signal each other.
//
// A warp deals with up to 32 ranks at once, one in each lane. They are either the ranks of its node, indexed by local
// rank, or one rank block. Rank block b is ranks 32b to 32b + 31 of the group.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

// False in the core module and true in the nvshmem module, which are compiled from the same sources. The core module's
// group is one node and one rank block, so its loops over rank blocks and its network code compile to nothing.
constexpr bool kAcrossNodes = DEEP_EP_ACROSS_NODES;
constexpr int kRankBlocks = kAcrossNodes ? 8 : 1;
constexpr int kMaxRanks = kRankBlocks * kWarpSize;

__host__ __device__ constexpr int rank_block_of(int rank) { return kRankBlocks == 1 ? 0 : rank / kWarpSize; }
__host__ __device__ constexpr int lane_of(int rank) { return kRankBlocks == 1 ? rank : rank % kWarpSize; }

// A set of up to 32 ranks, with one bit for each lane. It is also used for nodes, links and top-k columns.
struct RankSet {
  uint32_t bits;

  __host__ __device__ static RankSet only(int rank) { return {1u << rank}; }
  // Ranks 0 to `ranks` - 1. `ranks` must be at least 1.
  __host__ __device__ static RankSet first(int ranks) { return {~0u >> (kWarpSize - ranks)}; }

  __host__ __device__ bool any() const { return bits != 0; }
  __host__ __device__ bool has(int rank) const { return bits >> rank & 1; }
  __host__ __device__ RankSet with(int rank) const { return {bits | 1u << rank}; }
  __host__ __device__ RankSet without(int rank) const { return {bits & ~(1u << rank)}; }
  __host__ __device__ RankSet operator&(RankSet other) const { return {bits & other.bits}; }
  __host__ __device__ RankSet operator-(RankSet other) const { return {bits & ~other.bits}; }
};

// A set of ranks of the whole group.
struct GroupSet {
  RankSet rank_blocks[kRankBlocks];

  __host__ __device__ bool has(int rank) const { return rank_blocks[rank_block_of(rank)].has(lane_of(rank)); }
  __host__ __device__ void add(int rank) { rank_blocks[rank_block_of(rank)].bits |= 1u << lane_of(rank); }
};

// One flag for each lane, in the window of the rank that waits for them. Each flag has a single writing rank, so no
// atomics on a peer's memory are needed. Values only grow, so nothing has to be cleared between calls.
struct alignas(kLineBytes) Flags {
  uint64_t from[kWarpSize];
};

// One flag for each rank of the group.
struct GroupFlags {
  Flags rank_blocks[kRankBlocks];

  __host__ __device__ uint64_t* from(int rank) { return &rank_blocks[rank_block_of(rank)].from[lane_of(rank)]; }
};

}  // namespace deep_ep
