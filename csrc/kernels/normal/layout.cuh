// get_dispatch_layout: from each token's experts to its ranks, and the totals of both. No rank is contacted.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// A thread takes a token. Blocks with the same y count the same range of experts; those with y = 0 also do the ranks.
__global__ void __launch_bounds__(LayoutParams::kThreads) layout_kernel(const __grid_constant__ LayoutParams p) {
  __shared__ int counts[LayoutParams::kExpertsPerBlock];
  const int ranks = p.context.peers.size, experts = ranks * p.experts.per_rank;
  const int first_expert = blockIdx.y * LayoutParams::kExpertsPerBlock;
  const int counted = min(experts - first_expert, LayoutParams::kExpertsPerBlock);
  for (int i = threadIdx.x; i < counted; i += blockDim.x) counts[i] = 0;
  __syncthreads();

  const int64_t token = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  RankSet members{};
  for (int column = 0; token < p.tokens && column < p.experts.topk; ++column) {
    const int64_t id = p.experts.read(p.ids, token * p.experts.topk + column);
    if (id >= 0 && id < experts) {
      members = members.with(int(id) / p.experts.per_rank);
      if (id >= first_expert && id < first_expert + counted) atomicAdd(&counts[id - first_expert], 1);
    } else if (id != -1) {
      report_bad_expert(p.context, id, token, experts);
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < counted; i += blockDim.x) {
    if (counts[i]) atomicAdd(&p.per_expert[first_expert + i], counts[i]);
  }
  if (blockIdx.y != 0) return;
  if (token < p.tokens) {
    for (int rank = 0; rank < ranks; ++rank) p.membership[token * ranks + rank] = members.has(rank);
  }
  if (const int count = __popc(transpose(members.bits, ranks))) atomicAdd(&p.per_rank[lane()], count);
}

}  // namespace deep_ep
