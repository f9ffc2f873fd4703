// Sets of ranks, and flags with a word for each. A warp speaks to up to 32 ranks at once, a lane to each: the ranks of
// its node, or one band of a larger group.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

// The one difference between the modules' sources. In the core module a group is one node and one band, so that loops
// over bands, and whatever concerns the network, compile to nothing.
constexpr bool kAcrossNodes = DEEP_EP_ACROSS_NODES;
constexpr int kRankBlocks = kAcrossNodes ? 8 : 1;
constexpr int kMaxRanks = kRankBlocks * kWarpSize;

__host__ __device__ constexpr int rank_block_of(int rank) { return kRankBlocks == 1 ? 0 : rank / kWarpSize; }
__host__ __device__ constexpr int lane_of(int rank) { return kRankBlocks == 1 ? rank : rank % kWarpSize; }

// A bit for each lane.
struct RankSet {
  uint32_t bits;

  __host__ __device__ static RankSet only(int rank) { return {1u << rank}; }
  __host__ __device__ static RankSet first(int ranks) { return {~0u >> (kWarpSize - ranks)}; }

  __host__ __device__ bool any() const { return bits != 0; }
  __host__ __device__ bool has(int rank) const { return bits >> rank & 1; }
  __host__ __device__ RankSet with(int rank) const { return {bits | 1u << rank}; }
  __host__ __device__ RankSet without(int rank) const { return {bits & ~(1u << rank)}; }
  __host__ __device__ RankSet operator&(RankSet other) const { return {bits & other.bits}; }
  __host__ __device__ RankSet operator-(RankSet other) const { return {bits & ~other.bits}; }
};

// A bit for each rank of the group.
struct GroupSet {
  RankSet rank_blocks[kRankBlocks];

  __host__ __device__ bool has(int rank) const { return rank_blocks[rank_block_of(rank)].has(lane_of(rank)); }
  __host__ __device__ void add(int rank) { rank_blocks[rank_block_of(rank)].bits |= 1u << lane_of(rank); }
};

// A word for each lane, written by one rank alone and polled only by the window's owner. Values never decrease, so
// nothing is cleared between calls.
struct alignas(kLineBytes) Flags {
  uint64_t from[kWarpSize];
};

// A word for each rank of the group.
struct GroupFlags {
  Flags rank_blocks[kRankBlocks];

  __host__ __device__ uint64_t* from(int rank) { return &rank_blocks[rank_block_of(rank)].from[lane_of(rank)]; }
};

}  // namespace deep_ep
