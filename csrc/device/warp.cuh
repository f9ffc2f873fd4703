// Warp-level helpers. Unless a comment says otherwise, device functions in this tree are called by a whole warp.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

constexpr unsigned kAllLanes = ~0u;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// Goes through a shuffle so that the compiler knows that it is uniform. So even this needs the whole warp.
__device__ inline int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

__device__ inline int warps() { return blockDim.x / kWarpSize; }

template <class T>
__device__ T from_lane(int source, T value) {
  return __shfl_sync(kAllLanes, value, source);
}

__device__ inline RankSet from_lane(int source, RankSet ranks) { return {from_lane(source, ranks.bits)}; }

__device__ inline unsigned lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }

__device__ inline int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// By one thread. Removes the lowest rank from a set, and returns it.
__device__ inline int pop(RankSet& ranks) {
  const int rank = lowest_bit(ranks.bits);
  ranks.bits &= ranks.bits - 1;
  return rank;
}

__device__ inline int bits_below(unsigned bits, int position) { return __popc(bits & ((1u << position) - 1)); }

// Reads the lanes' `bits` as the rows of a bit matrix, and gives each of the first `columns` lanes its column.
__device__ inline unsigned transpose(unsigned bits, int columns) {
  unsigned mine = 0;
  for (int column = 0; column < columns; ++column) {
    const unsigned lanes = lanes_where(bits >> column & 1);
    if (lane() == column) mine = lanes;
  }
  return mine;
}

// The sum over this lane and all lower ones.
__device__ inline int inclusive_sum(int value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += lower;
  }
  return value;
}

}  // namespace deep_ep
