// layout_kernel, which implements get_dispatch_layout. From each token's expert ids it finds the ranks that the token
// goes to, and it counts the tokens for each expert, rank and node. It does not communicate.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// Each thread handles one token. blockIdx.y selects the range of experts that a block counts in shared memory. The
// blocks with blockIdx.y == 0 also write the membership matrix and count the ranks and nodes. Routing is described in
// routing.cuh.
template <class Routing>
__global__ void __launch_bounds__(LayoutParams::kThreads) layout_kernel(const __grid_constant__ LayoutParams p) {
  __shared__ int counts[LayoutParams::kExpertsPerBlock];
  const int ranks = p.context.group.size(), experts = ranks * p.experts.per_rank;
  const int first_expert = blockIdx.y * LayoutParams::kExpertsPerBlock;
  const int block_experts = min(experts - first_expert, LayoutParams::kExpertsPerBlock);
  for (int i = threadIdx.x; i < block_experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();

  const int64_t token = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  GroupSet token_ranks{};
  for (int column = 0; token < p.tokens && column < p.experts.topk; ++column) {
    const int64_t id = p.experts.read(p.ids, token * p.experts.topk + column);
    if (id >= 0 && id < experts) {
      token_ranks.add(int(id) / p.experts.per_rank);
      if (id >= first_expert && id < first_expert + block_experts) atomicAdd(&counts[id - first_expert], 1);
    } else if (id != -1) {
      report_bad_input(p.context, {BadInput::kNoSuchExpert, int(token), experts, id});
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < block_experts; i += blockDim.x) {
    if (counts[i]) atomicAdd(&p.per_expert[first_expert + i], counts[i]);
  }
  if (blockIdx.y != 0) return;
  if (token < p.tokens) {
    for (int rank = 0; rank < ranks; ++rank) p.membership[token * ranks + rank] = token_ranks.has(rank);
  }
  Routing::count_members(p.context.group, token_ranks, p.per_rank, p.per_node);
}

}  // namespace deep_ep
