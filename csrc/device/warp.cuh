// Warp-level helpers. Unless a comment says otherwise, a device function anywhere in csrc is called by a whole warp.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

constexpr unsigned kAllLanes = ~0u;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// The warp's index in its block. The shuffle tells the compiler that the value is the same in all lanes, and it means
// that the whole warp must make this call.
__device__ inline int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

__device__ inline int warps() { return blockDim.x / kWarpSize; }

template <class T>
__device__ T from_lane(int source, T value) {
  return __shfl_sync(kAllLanes, value, source);
}

__device__ inline RankSet from_lane(int source, RankSet ranks) { return {from_lane(source, ranks.bits)}; }

template <class T>
__device__ T* from_lane(int source, T* address) {
  return reinterpret_cast<T*>(from_lane(source, reinterpret_cast<uint64_t>(address)));
}

__device__ inline unsigned lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }

// Returns -1 if no bit is set.
__device__ inline int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// Removes the lowest rank from a set and returns it, or -1 if the set is empty. A single thread may call this.
__device__ inline int pop(RankSet& ranks) {
  const int rank = lowest_bit(ranks.bits);
  ranks.bits &= ranks.bits - 1;
  return rank;
}

// Counts the set bits below `position`.
__device__ inline int bits_below(unsigned bits, int position) { return __popc(bits & ((1u << position) - 1)); }

// Reads the lanes' `bits` as the rows of a bit matrix, and gives each of the first `columns` lanes its column.
__device__ inline unsigned transpose(unsigned bits, int columns) {
  unsigned own_column = 0;
  for (int column = 0; column < columns; ++column) {
    const unsigned lanes = lanes_where(bits >> column & 1);
    if (lane() == column) own_column = lanes;
  }
  return own_column;
}

// Returns the sum of `value` over this lane and all lower lanes.
__device__ inline int inclusive_sum(int value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += lower;
  }
  return value;
}

}  // namespace deep_ep
