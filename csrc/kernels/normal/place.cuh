// The second half of route_kernel (route.cuh). The ranks exchange bitmaps of the tokens that they send to each other
// (bitmaps.cuh). From them each rank gives every token that it receives an output row, in (source, token) order, and a
// position in the route's lists of entries, in (token, source) order. Dispatch and combine work through those lists in
// order.
#pragma once

#include "kernels/normal/bitmaps.cuh"
#include "kernels/normal/numbering.cuh"

namespace deep_ep::detail {

// Exchanges the bitmaps and writes the route, one round of tokens at a time. Called by the whole block.
template <class Routing>
__device__ void place_rows(const RouteParams& p, const Call& call, int rounds, typename Routing::Scratch& scratch) {
  const Group& group = p.context.group;
  Numbering& rows = Routing::row_numbering(group, scratch);
  __shared__ int first_rows[kMaxRanks];
  if (const int source = threadIdx.x; source < group.size()) {
    first_rows[source] = source == 0 ? 0 : p.route.rank_prefix[(source - 1) * group.size() + group.rank()];
  }
  for (int round = 0; round < rounds && exchange_bitmaps<Routing>(p, call, round); ++round) {
    for_each_rank(group, [&](int source) {
      number_bitmap(rows, source, group.control().bitmap[Routing::bitmap_buffer(call.number, round)][source], round);
      Routing::number_entries(group, source, round);
    });
    __syncthreads();  // Each warp has numbered some sources, and place_word reads all of them.
    const int words = min(ceil_div(call.most_tokens - round * Numbering::kTokens, kWarpSize), kBitmapWords);
    for (int word = warp(); word < words; word += warps()) Routing::place_word(p, rows, first_rows, round, word);
  }
}

}  // namespace deep_ep::detail
