// map_kernel, which prepares a routing map for route_kernel and for the Mapped placement. It does for a map what
// ordinals.cuh does for top-k ids, and also makes the layout. Nothing here communicates.
#pragma once

#include "device/warp.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// A block takes 32 experts, one for each lane, and each of its warps takes one contiguous slice of the tokens.
__global__ void __launch_bounds__(kRoutingThreads, 1) map_kernel(const __grid_constant__ MapParams p) {
  constexpr int kBatch = 16;  // The loads that a thread has in flight.
  __shared__ int counts[kWarpSize][kWarpSize];
  const int ranks = p.context.group.size(), experts = ranks * p.local_experts, slice = warp();
  const unsigned expert = blockIdx.x * kWarpSize + lane();
  const int64_t tokens_per_warp = ceil_div<int64_t>(p.tokens, kWarpSize), begin = slice * tokens_per_warp,
                end = expert < experts ? min(begin + tokens_per_warp, int64_t{p.tokens}) : 0;
  const auto batch_from = [&](int64_t first) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      bits |= unsigned{p.map[min(first + i, end - 1) * experts + expert] && first + i < end} << i;
    return bits;
  };

  int count = 0;
#pragma unroll 1
  for (int64_t first = begin; first < end; first += kBatch) count += __popc(batch_from(first));
  counts[slice][lane()] = count;
  __syncthreads();
  int ordinal = 0;
#pragma unroll 4
  for (int earlier = 0; earlier < slice; ++earlier) ordinal += counts[earlier][lane()];
  if (slice == kWarpSize - 1 && expert < experts) p.per_expert[expert] = ordinal + count;

#pragma unroll 1
  for (int64_t first = begin; first < end; first += kBatch) {
    unsigned bits = batch_from(first);
#pragma unroll 1
    for (int64_t token = first; token < min(first + kBatch, end); ++token, bits >>= 1) {
      p.ordinals[token * experts + expert] = bits & 1 ? ordinal++ : -1;
      if (bits & 1) p.membership[token * ranks + expert / p.local_experts] = true;
    }
  }
}

}  // namespace deep_ep
