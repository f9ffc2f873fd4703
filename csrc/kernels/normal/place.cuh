// place_kernel, the second of the two single-block kernels that make the route of a dispatch (count.cuh has the first).
// The ranks exchange bitmaps of the tokens that they send to each other (bitmaps.cuh). From them each rank gives every
// token that it receives an output row, in (source, token) order, and a position in the route's lists of entries, in
// (token, source) order. Dispatch and combine work through those lists in order.
#pragma once

#include "kernels/normal/bitmaps.cuh"
#include "kernels/normal/numbering.cuh"

namespace deep_ep {

namespace detail {

// Exchanges the bitmaps and writes the route, one round of tokens at a time. Called by the whole block.
template <class Routing>
__device__ void place_rows(const PlaceParams& p, const Call& call, int rounds) {
  const Group& group = p.context.group;
  Numbering& rows = Routing::row_numbering(group);
  __shared__ int first_rows[kMaxRanks];
  if (const int source = threadIdx.x; source < group.size()) {
    first_rows[source] = source == 0 ? 0 : p.route.rank_prefix[(source - 1) * group.size() + group.rank()];
  }
  for (int round = 0; round < rounds && exchange_bitmaps<Routing>(p, call, round); ++round) {
    for_each_rank(group, [&](int source) {
      number_bitmap(rows, source, group.control().bitmap[round % 2][source], round);
      Routing::number_entries(group, source, round);
    });
    __syncthreads();  // Each warp has numbered some sources, and place_word reads all of them.
    for (int word = warp(); word < kBitmapWords; word += warps()) Routing::place_word(p, rows, first_rows, round, word);
  }
}

}  // namespace detail

// Launched as one block. To save time the host may launch it before it knows the counts, with a guess at the route's
// size.
template <class Routing>
__global__ void __launch_bounds__(kRoutingThreads, 1) place_kernel(const __grid_constant__ PlaceParams p) {
  const Route& route = p.route;
  const RouteSummary summary = *route.summary;
  const bool has_room = route.has_room(summary.rows, summary.entries);
  // If the guess was too small, the host launches the kernel again with enough room. The handshake has not started, so
  // peers notice only that this rank is late.
  if (p.is_guess && !has_room) return;

  const int ranks = p.context.group.size();
  const bool traced = p.context.trace;
  const Call call = open_call(p.context, {traced, route.tokens, summary.id});
  const int rounds = ceil_div(call.most_tokens, Numbering::kTokens);
  const Matrix source_tokens = as_matrix(route.source_tokens);

  if (call.ok && has_room) {
    detail::place_rows<Routing>(p, call, rounds);
    if (!p.is_guess) fill_with_ones(source_tokens, summary.rows, route.most_rows);
  } else if (call.ok && warp() == 0) {
    const int needed = summary.rows > route.most_rows ? summary.rows : summary.entries;
    FailureSignal overflow{};
    overflow.cause = Cause::kOverflow;
    fail_and_tell(p.context, overflow, needed, route.most_rows);
  }
  // After a failure the route shows no received rows.
  if (close_call(p.context, call, traced, rounds)) {
    fill_with_ones(source_tokens, 0, route.most_rows);
#pragma unroll 1
    for (int i = threadIdx.x; i < ranks * ranks; i += blockDim.x) route.rank_prefix[i] = 0;
  }
}

}  // namespace deep_ep
