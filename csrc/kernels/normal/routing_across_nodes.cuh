// The part of route_kernel that runs only across nodes, where a token passes through the ring of its gateway on
// each node. A source sends the bitmaps for a whole node to its gateway there, which distributes them. All ranks of a
// node compute the same entries from the same bitmaps, and the gateway records them as its send entries.
#pragma once

#include "kernels/normal/bitmaps.cuh"
#include "kernels/normal/numbering.cuh"

namespace deep_ep {

namespace detail {

// Records which of the 32 tokens of a bitmap word enter each node. Called by a whole warp, with one lane for each
// token.
__device__ inline void write_token_masks(const RouteParams& p, int64_t token) {
  const Topology& topology = p.context.group.topology;
  if (token >= round_up(p.route.tokens, TokenMask::kTokens)) return;
  const RankSet nodes = token < p.route.tokens ? p.route.destinations()[token].nodes.with(topology.node) : RankSet{};
  uint32_t* halves = reinterpret_cast<uint32_t*>(p.route.masks_around(token) + lane());
  halves[token / kWarpSize % 2] = transpose(nodes.bits, topology.nodes);
}

// Builds this rank's bitmaps for all ranks, sends each node's to the gateway there, and waits for those
// of the sources that this rank is the gateway of. Called by the whole block. Returns false on failure.
[[nodiscard]] __device__ inline bool put_bitmaps(const RouteParams& p, const Call& call, int round) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  LinkControl& control = link_control(group);
  LinkControl::NodeBitmaps *in = control.bitmaps_in[round % 2], *out = control.bitmaps_out[round % 2];
  Flags& landed = control.bitmaps_landed[round % 2];

  for (int word = warp(); word < kBitmapWords; word += warps()) {
    const int64_t token = token_of(round, word);
    write_token_masks(p, token);
    for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
      const RankSet ranks =
          token < p.route.tokens ? p.route.destinations()[token].ranks.rank_blocks[rank_block] : RankSet{};
      const unsigned bits = transpose(ranks.bits, group.rank_block_size(rank_block));
      if (const int rank = lane_rank(rank_block); rank < group.size()) {
        const int node = topology.node_of[rank];
        (node == topology.node ? in[topology.own_link] : out[node])[topology.local_rank_of[rank]][word] = bits;
      }
    }
  }
  // The bitmaps for this rank's own node went straight into `in`. All warps must finish before any bitmap is sent.
  __syncthreads();

  // Warp n sends to node n. The warp of this rank's own node has nothing to send, so it waits for the incoming bitmaps.
  bool ok = true;
  if (const int node = warp(); node == topology.node) {
    const RankSet links = RankSet::first(topology.links).without(topology.own_link);
    ok = wait(p.context, landed, links, call.sequence_number(round), group.sources());
    acquire_puts(group);
  } else if (node < topology.nodes) {
    const int link = topology.our_link_on[node];
    release_writes();  // Makes the block's bitmaps visible to the network card before the put reads them.
    network::put_by_warp(in[link], out[node], topology.node_size[node] * sizeof(out[node][0]),
                         {&landed.from[link], call.sequence_number(round)}, topology.pe[topology.gateway[node]]);
  }
  return __syncthreads_and(ok);
}

// Forwards the bitmaps that this rank holds as a gateway. For each link, every rank of the node gets its
// own bitmap, and the bitmap `entering` of the source's tokens that pass through this gateway's ring. Called by the
// whole block.
__device__ inline void distribute_bitmaps(const RouteParams& p, int round) {
  const Group& group = p.context.group;
  const Peers& peers = group.peers;
  LinkControl& control = link_control(group);
  for (int i = threadIdx.x; i < group.topology.links * kBitmapWords; i += blockDim.x) {
    const int link = i / kBitmapWords, word = i % kBitmapWords, source = group.topology.source[link];
    const int64_t tokens_left = p.route.tokens - (int64_t{round} * Numbering::kTokens + word * kWarpSize);
    // All of a rank's own tokens are entries of its ring. A remote token is one only if some rank of this node gets it.
    uint32_t entering =
        source == group.rank() && tokens_left > 0 ? RankSet::first(min(tokens_left, int64_t{kWarpSize})).bits : 0;
    for (int local_rank = 0; local_rank < peers.size; ++local_rank) {
      const uint32_t bits = control.bitmaps_in[round % 2][link][local_rank][word];
      *peers.at(local_rank, &peers.control().bitmap[round % 2][source][word]) = bits;
      entering |= bits;
    }
    for (int local_rank = 0; local_rank < peers.size; ++local_rank)
      *peers.at(local_rank, &control.entering[round % 2][source][word]) = entering;
  }
}

// Returns the local ranks that this lane's token goes to. This rank must be the gateway of `source`.
// Called by a whole warp.
__device__ inline RankSet local_ranks_of(const Group& group, int round, int source, int word) {
  const auto& bitmaps = link_control(group).bitmaps_in[round % 2][group.topology.link_of[source]];
  return {transpose(lane() < group.peers.size ? bitmaps[lane()][word] : 0, kWarpSize)};
}

}  // namespace detail

// The Routing across nodes (see routing.cuh).
struct GatewayRouting {
  __device__ static RankSet count_members(const Group& group, const GroupSet& token_ranks, int* per_rank,
                                          int* per_node) {
    RankSet nodes{};
    for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
      const int count = __popc(transpose(token_ranks.rank_blocks[rank_block].bits, group.rank_block_size(rank_block)));
      if (count) atomicAdd(&per_rank[lane_rank(rank_block)], count);
      for (RankSet ranks_left = token_ranks.rank_blocks[rank_block]; ranks_left.any();) {
        nodes = nodes.with(group.topology.node_of[rank_block * kWarpSize + pop(ranks_left)]);
      }
    }
    if (const int count = __popc(transpose(nodes.bits, group.topology.nodes))) atomicAdd(&per_node[lane()], count);
    return nodes;
  }

  __device__ static void store_destinations(const Route& route, int64_t token, const GroupSet& ranks, RankSet nodes) {
    route.destinations()[token] = {ranks, nodes};
  }

  __device__ static void write_entries(const RouteParams& p, const int* per_node, int peer, TokenCounts& counts) {
    const Group& group = p.context.group;
    if (lane() == 0) counts.entries = group.is_mapped(peer) ? p.route.tokens : per_node[group.topology.node_of[peer]];
  }

  __device__ static int sum_entries(bool is_link, const TokenCounts& counts) {
    return __reduce_add_sync(kAllLanes, is_link ? counts.entries : 0);
  }

  static constexpr bool kFirstBitmapsComeWithCounts = false;  // They must first pass through the gateways.
  __device__ static void send_first_bitmaps(const RouteParams&, uint64_t /*call_number*/) {}
  __device__ static int bitmap_buffer(uint64_t /*call_number*/, int round) { return round % 2; }

  [[nodiscard]] __device__ static bool send_bitmaps(const RouteParams& p, const Call& call, int round) {
    if (!detail::put_bitmaps(p, call, round)) return false;
    detail::distribute_bitmaps(p, round);
    return true;
  }

  // The numberings are too large for shared memory, and are in the window instead.
  struct Scratch {};
  __device__ static Numbering& row_numbering(const Group& group, Scratch&) { return link_control(group).rows; }

  __device__ static void number_entries(const Group& group, int source, int round) {
    LinkControl& control = link_control(group);
    number_bitmap(control.entries, source, control.entering[round % 2][source], round);
  }

  __device__ static void place_word(const RouteParams& p, const Numbering& rows, const int* first_rows, int round,
                                    int word) {
    const Group& group = p.context.group;
    const int token = token_of(round, word);
    // The entries of each gateway's ring are sorted by (token, source), as the receive entries are.
    int next_receive_entry = 0, next_entry[kWarpSize] = {};
    for_each_source(group, rows, word, [&](int source, TokenBit as_row, TokenBit as_entry) {
      const int local_rank = group.gateway_local_rank(source);
      if (local_rank != group.peers.rank) next_receive_entry += as_row.ordinal;
      next_entry[local_rank] += as_entry.ordinal;
    });

    for_each_source(group, rows, word, [&](int source, TokenBit as_row, TokenBit as_entry) {
      const int local_rank = group.gateway_local_rank(source),
                row = as_row.is_set ? first_rows[source] + as_row.ordinal : -1;
      const int entry = as_entry.is_set ? next_entry[local_rank]++ : token;
      if (as_row.is_set) p.route.source_tokens[row] = token;
      if (local_rank != group.peers.rank) {
        if (as_row.is_set) p.route.receive_entries[next_receive_entry++] = {entry, local_rank, row, source};
      } else {
        const RankSet local_ranks = detail::local_ranks_of(group, round, source, word);
        if (!as_entry.is_set) return;
        p.route.send_entries()[entry] = {local_ranks, row};
        const uint32_t* halves = &link_control(group).entries.bits[source][word & ~1];
        p.route.entry_sources()[entry] = {
            token, group.topology.link_of[source], {uint64_t{halves[1]} << 32 | halves[0]}};
      }
    });
  }

 private:
  // Calls `visit(source, as_row, as_entry)` for every source in rank order. They are the bits of this lane's token in
  // two bitmaps: that of the rows that this rank receives, and that of the entries of the source's gateway.
  template <class Visit>
  __device__ static void for_each_source(const Group& group, const Numbering& rows, int word, Visit visit) {
    const Numbering& entries = link_control(group).entries;
    for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
      const bool exists = lane_rank(rank_block) < group.size();
      const uint2 row = exists ? load_word(rows, rank_block, word) : uint2{},
                  entry = exists ? load_word(entries, rank_block, word) : uint2{};
#pragma unroll 1
      for (int i = 0; i < group.rank_block_size(rank_block); ++i) {
        visit(rank_block * kWarpSize + i, token_bit(row, i), token_bit(entry, i));
      }
    }
  }
};

}  // namespace deep_ep
