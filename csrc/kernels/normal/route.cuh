// route_kernel, which makes the route of a dispatch. It exchanges token counts with all ranks (count.cuh), and then
// gives each token that will arrive its row (place.cuh).
#pragma once

#include "kernels/normal/count.cuh"
#include "kernels/normal/place.cuh"

namespace deep_ep {

// Launched as one block. Routing is described in routing.cuh.
template <class Routing>
__global__ void __launch_bounds__(kRoutingThreads, 1) route_kernel(const __grid_constant__ RouteParams p) {
  const Route& route = p.route;
  __shared__ union {  // There is no room for each half of the kernel to have its own.
    ChoiceCounts for_counting;
    typename Routing::Scratch for_placing;
  } scratch;
  const Call call =
      p.resumes ? continue_call(p.context, *route.summary) : detail::exchange_counts<Routing>(p, scratch.for_counting);
  __syncthreads();  // All threads read the summary and `rank_prefix`, which single warps have written.
  const RouteSummary summary = *route.summary;
  const bool has_room = route.has_room(summary.rows, summary.entries), is_guess = p.request_id != 0;
  // If the guess was too small, the host launches the kernel again with enough room. Peers notice only that this rank
  // is late.
  if (is_guess && !has_room) return;

  const int ranks = p.context.group.size(), rounds = ceil_div(call.most_tokens, Numbering::kTokens);
  const Matrix source_tokens = as_matrix(route.source_tokens);
  if (call.ok && has_room) {
    detail::place_rows<Routing>(p, call, rounds, scratch.for_placing);
    if (!is_guess) fill_with_ones(source_tokens, summary.rows, route.most_rows);
  } else if (call.ok && warp() == 0) {
    const int needed = summary.rows > route.most_rows ? summary.rows : summary.entries;
    FailureSignal overflow{};
    overflow.cause = Cause::kOverflow;
    fail_and_tell(p.context, overflow, needed, route.most_rows);
  }
  // After a failure the route shows no received rows.
  if (close_call(p.context, call, p.context.trace, rounds)) {
    fill_with_ones(source_tokens, 0, route.most_rows);
#pragma unroll 1
    for (int i = threadIdx.x; i < ranks * ranks; i += blockDim.x) route.rank_prefix[i] = 0;
  }
}

}  // namespace deep_ep
