// ordinal_kernel, which numbers this rank's tokens for each expert, in token order. In an expanded dispatch that
// ordinal travels with the expert id, and the receiver computes the output row from it (layout/expert_groups.hpp).
// Nothing here communicates.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

namespace detail {

// Reports bad input if the id at position `at` also appears in an earlier column of the same token. Called by one
// thread.
__device__ inline void check_not_repeated(const OrdinalParams& p, int64_t at, int64_t id) {
  const int token = at / p.experts.topk;
  for (int64_t earlier = int64_t{token} * p.experts.topk; earlier < at; ++earlier) {
    if (p.experts.read(p.ids, earlier) == id) report_bad_input(p.context, {BadInput::kRepeatedExpert, token, 0, id});
  }
}

}  // namespace detail

// The shared memory of number_choices: a count for each warp and expert.
using ChoiceCounts = int[kWarpSize][OrdinalParams::kExpertsPerBlock];

// Writes the outputs for one range of experts. Called by the whole block, in which each warp takes one contiguous slice
// of the ids.
__device__ inline void number_choices(const OrdinalParams& p, int first_expert, ChoiceCounts& counts) {
  constexpr int kExperts = OrdinalParams::kExpertsPerBlock;
  const int experts = p.context.group.size() * p.experts.per_rank;
  const int64_t ids = int64_t{p.tokens} * p.experts.topk, ids_per_warp = ceil_div<int64_t>(ids, kWarpSize);
  const int64_t begin = warp() * ids_per_warp, end = min(begin + ids_per_warp, ids);
  const auto is_in_range = [&](int64_t id) { return id < experts && uint64_t(id) - first_expert < kExperts; };
  int* warp_counts = counts[warp()];

  // Each warp counts how often each expert appears in its slice.
  for (int i = lane(); i < kExperts; i += kWarpSize) warp_counts[i] = 0;
  __syncwarp();
#pragma unroll 4
  for (int64_t at = begin + lane(); at < end; at += kWarpSize) {
    if (const int64_t id = p.experts.read(p.ids, at); is_in_range(id)) atomicAdd(&warp_counts[id - first_expert], 1);
  }
  __syncthreads();
  // An exclusive prefix sum over the warps turns the counts into the first ordinal of each slice.
  if (const int index = threadIdx.x; index < kExperts && first_expert + index < experts) {
    int earlier = 0;
#pragma unroll 8
    for (int i = 0; i < kWarpSize; ++i) {
      const int count = counts[i][index];
      counts[i][index] = earlier;
      earlier += count;
    }
    if (p.per_expert) p.per_expert[first_expert + index] = earlier;
  }
  __syncthreads();

  // Each warp numbers its slice, 32 ids at a time. Lanes that hold the same expert take consecutive ordinals.
  for (int64_t at = begin + lane(); p.choices && at - lane() < end; at += kWarpSize) {
    const int64_t id = at < end ? p.experts.read(p.ids, at) : -1;
    const int index = is_in_range(id) ? id - first_expert : -1;
    const unsigned same_expert = __match_any_sync(kAllLanes, index);
    const int ordinal = index < 0 ? 0 : warp_counts[index] + bits_below(same_expert, lane());
    __syncwarp();  // All lanes must read the count before one of them advances it.
    if (index >= 0) {
      if (lane() == lowest_bit(same_expert)) warp_counts[index] += __popc(same_expert);
      p.choices[at] = {int(id), ordinal};
      detail::check_not_repeated(p, at, id);
    } else if (at < end && first_expert == 0 && uint64_t(id) >= experts) {
      // An id of -1 or out of range is in no range, so it is written with the first range, as "no expert".
      p.choices[at] = {-1, -1};
    }
    __syncwarp();  // The next iteration must see the advanced counts.
  }
}

// Each block takes one range of experts.
__global__ void __launch_bounds__(kRoutingThreads, 1) ordinal_kernel(const __grid_constant__ OrdinalParams p) {
  __shared__ ChoiceCounts counts;
  number_choices(p, blockIdx.x * OrdinalParams::kExpertsPerBlock, counts);
}

}  // namespace deep_ep
