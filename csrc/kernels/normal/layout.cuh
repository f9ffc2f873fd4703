// get_dispatch_layout: from each token's experts to its ranks, and the totals of both. No rank is contacted.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// Each lane brings one token's ranks, and they are counted. Across nodes so are its nodes, which are returned.
__device__ inline RankSet count_members(const Group& group, const GroupSet& members, int* per_rank, int* per_node) {
  RankSet nodes{};
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const int count = __popc(transpose(members.rank_blocks[rank_block].bits, group.rank_block_size(rank_block)));
    if (count) atomicAdd(&per_rank[lane_rank(rank_block)], count);
    for (RankSet left = members.rank_blocks[rank_block]; kAcrossNodes && left.any();) {
      nodes = nodes.with(group.topology.node_of[rank_block * kWarpSize + pop(left)]);
    }
  }
  if constexpr (kAcrossNodes) {
    if (const int count = __popc(transpose(nodes.bits, group.topology.nodes))) atomicAdd(&per_node[lane()], count);
  }
  return nodes;
}

// A thread takes a token. Blocks with the same y count the same range of experts; those with y = 0 also do the ranks.
__global__ void __launch_bounds__(LayoutParams::kThreads) layout_kernel(const __grid_constant__ LayoutParams p) {
  __shared__ int counts[LayoutParams::kExpertsPerBlock];
  const int ranks = p.context.group.size(), experts = ranks * p.experts.per_rank;
  const int first_expert = blockIdx.y * LayoutParams::kExpertsPerBlock;
  const int counted = min(experts - first_expert, LayoutParams::kExpertsPerBlock);
  for (int i = threadIdx.x; i < counted; i += blockDim.x) counts[i] = 0;
  __syncthreads();

  const int64_t token = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  GroupSet members{};
  for (int column = 0; token < p.tokens && column < p.experts.topk; ++column) {
    const int64_t id = p.experts.read(p.ids, token * p.experts.topk + column);
    if (id >= 0 && id < experts) {
      members.add(int(id) / p.experts.per_rank);
      if (id >= first_expert && id < first_expert + counted) atomicAdd(&counts[id - first_expert], 1);
    } else if (id != -1) {
      report_bad_input(p.context, {BadInput::kNoSuchExpert, int(token), experts, id});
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
  count_members(p.context.group, members, p.per_rank, p.per_node);
}

}  // namespace deep_ep
