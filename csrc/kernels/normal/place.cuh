// The second routing kernel gives each token that we get its row in the output, and its turn.
#pragma once

#include "kernels/normal/bitmaps.cuh"

namespace deep_ep {

namespace detail {

// Takes in one source's bitmap of this round, and numbers on from the last.
__device__ inline void take_in(Numbering& numbering, int source, const uint32_t* bitmap, int round) {
  constexpr int kLast = kBitmapWords - 1;
  int seen = round == 0 ? 0 : numbering.earlier[source][kLast] + __popc(numbering.bits[source][kLast]);
#pragma unroll
  for (int i = 0; i < kBitmapWords / kWarpSize; ++i) {
    const int word = i * kWarpSize + lane();
    const unsigned bits = bitmap[word];
    const int through = seen + inclusive_sum(__popc(bits));
    numbering.bits[source][word] = bits;
    numbering.earlier[source][word] = through - __popc(bits);
    seen = from_lane(kWarpSize - 1, through);
  }
}

// What one source's bitmap says about this lane's token.
struct Mark {
  bool is_set;
  int ordinal;
};

// Calls `visit(source, row mark, entry mark)` for all sources in turn. Each lane fetches one source's word for all.
template <class Visit>
__device__ void for_each_source(const Group& group, const Numbering& rows, int word, Visit visit) {
  const Numbering& entries = kAcrossNodes ? link_control(group).entries : rows;
  const auto fetch = [&](const Numbering& of, int rank_block) {
    return uint2{of.bits[lane_rank(rank_block)][word], unsigned(of.earlier[lane_rank(rank_block)][word])};
  };
  const auto mark = [](uint2 fetched, int holder) {
    const unsigned bits = from_lane(holder, fetched.x);
    return Mark{bool(bits >> lane() & 1), int(from_lane(holder, fetched.y)) + bits_below(bits, lane())};
  };
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const bool exists = lane_rank(rank_block) < group.size();
    const uint2 row = exists ? fetch(rows, rank_block) : uint2{},
                entry = kAcrossNodes && exists ? fetch(entries, rank_block) : uint2{};
#pragma unroll 1
    for (int i = 0; i < group.rank_block_size(rank_block); ++i) {
      visit(rank_block * kWarpSize + i, mark(row, i), kAcrossNodes ? mark(entry, i) : Mark{});
    }
  }
}

// The seats that this lane's token goes to, from a source whose gateway we are.
__device__ inline RankSet local_ranks_of(const Group& group, int round, int source, int word) {
  const auto& bitmaps = link_control(group).bitmaps_in[round % 2][group.topology.link_of[source]];
  return {transpose(lane() < group.peers.size ? bitmaps[lane()][word] : 0, kWarpSize)};
}

// Gives rows to the 32 tokens of one word, a lane each, from every source that sends them. Across nodes it also finds
// which of its gateway's entries each one is. All ranks of a node work that out alike, and the gateway writes it down.
__device__ inline void place_word(const PlaceParams& p, const Numbering& rows, const int* first_rows, int round,
                                  int word) {
  const Group& group = p.context.group;
  const int token = token_of(round, word);
  // In either list, a token comes after all of lower index.
  int next_receive_entry = 0, next_entry[kAcrossNodes ? kWarpSize : 1] = {};
  for_each_source(group, rows, word, [&](int source, Mark as_row, Mark as_entry) {
    const int local_rank = group.gateway_local_rank(source);
    if (local_rank != group.peers.rank) next_receive_entry += as_row.ordinal;
    if constexpr (kAcrossNodes) next_entry[local_rank] += as_entry.ordinal;
  });

  for_each_source(group, rows, word, [&](int source, Mark as_row, Mark as_entry) {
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

__device__ inline Numbering& row_numbering(const Group& group) {
  if constexpr (kAcrossNodes) {
    return link_control(group).rows;
  } else {
    __shared__ Numbering numbering;
    return numbering;
  }
}

__device__ inline void place_rows(const PlaceParams& p, const Call& call, int rounds) {
  const Group& group = p.context.group;
  Numbering& rows = row_numbering(group);
  __shared__ int first_rows[kMaxRanks];
  if (const int source = threadIdx.x; source < group.size()) {
    first_rows[source] = source == 0 ? 0 : p.route.rank_prefix[(source - 1) * group.size() + group.rank()];
  }
  for (int round = 0; round < rounds && exchange_bitmaps(p, call, round); ++round) {
    for_each_rank(group, [&](int source) {
      take_in(rows, source, group.control().bitmap[round % 2][source], round);
      if (LinkControl& control = link_control(group); kAcrossNodes) {
        take_in(control.entries, source, control.entering[round % 2][source], round);
      }
    });
    __syncthreads();
    for (int word = warp(); word < kBitmapWords; word += warps()) place_word(p, rows, first_rows, round, word);
  }
}

}  // namespace detail

__global__ void __launch_bounds__(kRoutingThreads, 1) place_kernel(const __grid_constant__ PlaceParams p) {
  const Route& route = p.route;
  const RouteSummary summary = *route.summary;
  const bool has_room = route.has_room(summary.rows, summary.entries);
  // The host will launch this again with more. Peers see only that we come late to the handshake.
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
    const int excess = summary.rows > route.most_rows ? summary.rows : summary.entries;
    fail_and_notify(p.context, {Cause::kOverflow}, excess, route.most_rows);
  }
  if (close_call(p.context, call, traced, rounds)) {
    fill_with_ones(source_tokens, 0, route.most_rows);
#pragma unroll 1
    for (int i = threadIdx.x; i < ranks * ranks; i += blockDim.x) route.rank_prefix[i] = 0;
  }
}

}  // namespace deep_ep
