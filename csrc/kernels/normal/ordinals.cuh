// Before an expanded dispatch: numbers our tokens for each expert in ascending order. No rank is contacted.
#pragma once

#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

namespace detail {

// By one thread.
__device__ inline void check_named_once(const OrdinalParams& p, int64_t at, int64_t id) {
  const int token = at / p.experts.topk;
  for (int64_t earlier = int64_t{token} * p.experts.topk; earlier < at; ++earlier) {
    if (p.experts.read(p.ids, earlier) == id) report_bad_input(p.context, {BadInput::kRepeatedExpert, token, 0, id});
  }
}

}  // namespace detail

// A block takes a range of experts, and each of its warps one stretch of the ids: first to count, and then to number.
__global__ void __launch_bounds__(kRoutingThreads, 1) ordinal_kernel(const __grid_constant__ OrdinalParams p) {
  constexpr int kExperts = OrdinalParams::kExpertsPerBlock;
  __shared__ int counts[kWarpSize][kExperts];
  const int experts = p.context.group.size() * p.experts.per_rank, first_expert = blockIdx.x * kExperts;
  const int64_t ids = int64_t{p.tokens} * p.experts.topk, stretch = ceil_div<int64_t>(ids, kWarpSize);
  const int64_t begin = warp() * stretch, end = min(begin + stretch, ids);
  const auto is_ours = [&](int64_t id) { return id < experts && uint64_t(id) - first_expert < kExperts; };
  int* ours = counts[warp()];

  for (int i = lane(); i < kExperts; i += kWarpSize) ours[i] = 0;
  __syncwarp();
#pragma unroll 4
  for (int64_t at = begin + lane(); at < end; at += kWarpSize) {
    if (const int64_t id = p.experts.read(p.ids, at); is_ours(id)) atomicAdd(&ours[id - first_expert], 1);
  }
  __syncthreads();
  for (int i = 0, earlier = 0; threadIdx.x < kExperts && i < kWarpSize; ++i) {
    const int count = counts[i][threadIdx.x];
    counts[i][threadIdx.x] = earlier;
    earlier += count;
  }
  __syncthreads();

  for (int64_t at = begin + lane(); at - lane() < end; at += kWarpSize) {
    const int64_t id = at < end ? p.experts.read(p.ids, at) : -1;
    const int index = is_ours(id) ? id - first_expert : -1;
    const unsigned alike = __match_any_sync(kAllLanes, index);
    const int ordinal = index < 0 ? 0 : ours[index] + bits_below(alike, lane());
    __syncwarp();
    if (index >= 0) {
      if (lane() == lowest_bit(alike)) ours[index] += __popc(alike);
      p.choices[at] = {int(id), ordinal};
      detail::check_named_once(p, at, id);
    } else if (at < end && blockIdx.x == 0 && uint64_t(id) >= experts) {
      p.choices[at] = {-1, -1};
    }
    __syncwarp();
  }
}

}  // namespace deep_ep
