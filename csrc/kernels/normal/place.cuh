// place_kernel, the second of the two single-block kernels that make the route of a dispatch (count.cuh has the first).
// The ranks exchange bitmaps of the tokens that they send to each other (bitmaps.cuh). From them each rank gives every
// token that it receives an output row, in (source, token) order, and a position in the route's lists of entries, in
// (token, source) order. Dispatch and combine work through those lists in order.
#pragma once

#include "kernels/normal/bitmaps.cuh"

namespace deep_ep {

namespace detail {

// Copies one source's bitmap for this round into `numbering`, and records how many bits are set before each word. The
// count continues from the previous round. Called by one warp.
__device__ inline void number_bitmap(Numbering& numbering, int source, const uint32_t* bitmap, int round) {
  constexpr int kLast = kBitmapWords - 1;
  int seen = round == 0 ? 0 : numbering.earlier[source][kLast] + __popc(numbering.bits[source][kLast]);
#pragma unroll
  for (int i = 0; i < kBitmapWords / kWarpSize; ++i) {
    const int word = i * kWarpSize + lane();
    const unsigned bits = bitmap[word];
    const int prefix = seen + inclusive_sum(__popc(bits));
    numbering.bits[source][word] = bits;
    numbering.earlier[source][word] = prefix - __popc(bits);
    seen = from_lane(kWarpSize - 1, prefix);
  }
}

// What one source's bitmap says about this lane's token.
struct TokenBit {
  bool is_set;
  int ordinal;  // The number of bits set for earlier tokens, whether or not this token's bit is set.
};

// Calls `visit(source, as_row, as_entry)` for every source in rank order. `as_row` is the token's bit in the bitmap of
// rows that this rank receives. Across nodes, `as_entry` is its bit in the bitmap of entries of the source's gateway.
// Called by a whole warp: each lane loads the word of one source, and shuffles share it with the other lanes.
template <class Visit>
__device__ void for_each_source(const Group& group, const Numbering& rows, int word, Visit visit) {
  const Numbering& entries = kAcrossNodes ? link_control(group).entries : rows;
  const auto fetch = [&](const Numbering& numbering, int rank_block) {
    return uint2{numbering.bits[lane_rank(rank_block)][word], unsigned(numbering.earlier[lane_rank(rank_block)][word])};
  };
  const auto token_bit = [](uint2 fetched, int source_lane) {
    const unsigned bits = from_lane(source_lane, fetched.x);
    return TokenBit{bool(bits >> lane() & 1), int(from_lane(source_lane, fetched.y)) + bits_below(bits, lane())};
  };
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const bool exists = lane_rank(rank_block) < group.size();
    const uint2 row = exists ? fetch(rows, rank_block) : uint2{},
                entry = kAcrossNodes && exists ? fetch(entries, rank_block) : uint2{};
#pragma unroll 1
    for (int i = 0; i < group.rank_block_size(rank_block); ++i) {
      visit(rank_block * kWarpSize + i, token_bit(row, i), kAcrossNodes ? token_bit(entry, i) : TokenBit{});
    }
  }
}

// Across nodes: returns the local ranks that this lane's token goes to. This rank must be the gateway of `source`.
// Called by a whole warp.
__device__ inline RankSet local_ranks_of(const Group& group, int round, int source, int word) {
  const auto& bitmaps = link_control(group).bitmaps_in[round % 2][group.topology.link_of[source]];
  return {transpose(lane() < group.peers.size ? bitmaps[lane()][word] : 0, kWarpSize)};
}

// Writes the route for the 32 token indices of one bitmap word, from all sources. Called by a whole warp, with one lane
// for each token index. Across nodes it also computes each token's entry in its gateway's ring. All ranks of a node
// compute the same entries from the same bitmaps, and the gateway records them as its send entries.
__device__ inline void place_word(const PlaceParams& p, const Numbering& rows, const int* first_rows, int round,
                                  int word) {
  const Group& group = p.context.group;
  const int token = token_of(round, word);
  // The lists are sorted by (token, source), so the items of this token index start after those of all lower indices.
  // The first loop finds that position by adding up the ordinals, and the second loop writes the items.
  int next_receive_entry = 0, next_entry[kAcrossNodes ? kWarpSize : 1] = {};
  for_each_source(group, rows, word, [&](int source, TokenBit as_row, TokenBit as_entry) {
    const int local_rank = group.gateway_local_rank(source);
    if (local_rank != group.peers.rank) next_receive_entry += as_row.ordinal;
    if constexpr (kAcrossNodes) next_entry[local_rank] += as_entry.ordinal;
  });

  for_each_source(group, rows, word, [&](int source, TokenBit as_row, TokenBit as_entry) {
    const int local_rank = group.gateway_local_rank(source),
              row = as_row.is_set ? first_rows[source] + as_row.ordinal : -1;
    const int entry = kAcrossNodes && as_entry.is_set ? next_entry[local_rank]++ : token;
    if (as_row.is_set) p.route.source_tokens[row] = token;
    if (local_rank != group.peers.rank) {
      if (as_row.is_set) p.route.receive_entries[next_receive_entry++] = {entry, local_rank, row, source};
    } else if constexpr (kAcrossNodes) {
      const RankSet local_ranks = local_ranks_of(group, round, source, word);
      if (!as_entry.is_set) return;
      p.route.send_entries()[entry] = {local_ranks, row};
      p.route.entry_sources()[entry] = {token, group.topology.link_of[source]};
    } else if (as_row.is_set) {
      p.route.send_entries()[entry].own_row = row;
    }
  });
}

// Returns the storage for the numbering of received rows. Across nodes it is too large for shared memory, and is in the
// window instead.
__device__ inline Numbering& row_numbering(const Group& group) {
  if constexpr (kAcrossNodes) {
    return link_control(group).rows;
  } else {
    __shared__ Numbering numbering;
    return numbering;
  }
}

// Exchanges the bitmaps and writes the route, one round of tokens at a time. Called by the whole block.
__device__ inline void place_rows(const PlaceParams& p, const Call& call, int rounds) {
  const Group& group = p.context.group;
  Numbering& rows = row_numbering(group);
  __shared__ int first_rows[kMaxRanks];
  if (const int source = threadIdx.x; source < group.size()) {
    first_rows[source] = source == 0 ? 0 : p.route.rank_prefix[(source - 1) * group.size() + group.rank()];
  }
  for (int round = 0; round < rounds && exchange_bitmaps(p, call, round); ++round) {
    for_each_rank(group, [&](int source) {
      number_bitmap(rows, source, group.control().bitmap[round % 2][source], round);
      if (LinkControl& control = link_control(group); kAcrossNodes) {
        number_bitmap(control.entries, source, control.entering[round % 2][source], round);
      }
    });
    __syncthreads();  // Each warp has numbered some sources, and place_word reads all of them.
    for (int word = warp(); word < kBitmapWords; word += warps()) place_word(p, rows, first_rows, round, word);
  }
}

}  // namespace detail

// Launched as one block. To save time the host may launch it before it knows the counts, with a guess at the route's
// size.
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
    detail::place_rows(p, call, rounds);
    if (!p.is_guess) fill_with_ones(source_tokens, summary.rows, route.most_rows);
  } else if (call.ok && warp() == 0) {
    const int needed = summary.rows > route.most_rows ? summary.rows : summary.entries;
    fail_and_tell(p.context, {Cause::kOverflow}, needed, route.most_rows);
  }
  // After a failure the route shows no received rows.
  if (close_call(p.context, call, traced, rounds)) {
    fill_with_ones(source_tokens, 0, route.most_rows);
#pragma unroll 1
    for (int i = threadIdx.x; i < ranks * ranks; i += blockDim.x) route.rank_prefix[i] = 0;
  }
}

}  // namespace deep_ep
