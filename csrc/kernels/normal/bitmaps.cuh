// How every rank learns which tokens it gets from each source: a bit for each token, one round of them at a time.
// Across nodes a source sends a whole node's bitmaps to its gateway there, which hands them out.
//
// A rank ends a round only with the bitmaps of all sources, and each sends them only after it has ended the round
// before. So by then everything of that earlier round has been read, and its half of each pair is free.
#pragma once

#include "kernels/normal/handshake.cuh"

namespace deep_ep {

namespace detail {

// This lane's token.
__device__ inline int64_t token_of(int round, int word) {
  return int64_t{round} * Numbering::kTokens + word * kWarpSize + lane();
}

// All of these are by the block.

__device__ inline void push_bitmaps(const PlaceParams& p, int round) {
  const Peers& peers = p.context.group.peers;
  for (int word = warp(); word < kBitmapWords; word += warps()) {
    const int64_t token = token_of(round, word);
    const unsigned bits = transpose(token < p.route.tokens ? p.route.send_entries()[token].ranks.bits : 0, peers.size);
    if (lane() < peers.size) *peers.at(lane(), &peers.control().bitmap[round % 2][peers.rank][word]) = bits;
  }
}

[[nodiscard]] __device__ inline bool put_bitmaps(const PlaceParams& p, const Call& call, int round) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  LinkControl& control = link_control(group);
  LinkControl::NodeBitmaps *in = control.bitmaps_in[round % 2], *out = control.bitmaps_out[round % 2];
  Flags& landed = control.bitmaps_landed[round % 2];

  for (int word = warp(); word < kBitmapWords; word += warps()) {
    const int64_t token = token_of(round, word);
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
  __syncthreads();

  bool ok = true;
  if (const int node = warp(); node == topology.node) {
    const RankSet links = RankSet::first(topology.links).without(topology.own_link);
    ok = wait(p.context, landed, links, call.sequence_number(round), group.sources());
  } else if (node < topology.nodes) {
    const int link = topology.our_link_on[node];
    release_writes();  // To the network card.
    network::put_by_warp(in[link], out[node], topology.node_size[node] * sizeof(out[node][0]),
                         {&landed.from[link], call.sequence_number(round)}, topology.pe[topology.gateway[node]]);
  }
  return __syncthreads_and(ok);
}

// Each rank of our node gets its own bitmap from each of our links, and one of that link's entries.
__device__ inline void hand_out_bitmaps(const PlaceParams& p, int round) {
  const Group& group = p.context.group;
  const Peers& peers = group.peers;
  LinkControl& control = link_control(group);
  for (int i = threadIdx.x; i < group.topology.links * kBitmapWords; i += blockDim.x) {
    const int link = i / kBitmapWords, word = i % kBitmapWords, source = group.topology.source[link];
    const int64_t rest = p.route.tokens - (int64_t{round} * Numbering::kTokens + word * kWarpSize);
    uint32_t entering = source == group.rank() && rest > 0 ? RankSet::first(min(rest, int64_t{kWarpSize})).bits : 0;
    for (int local_rank = 0; local_rank < peers.size; ++local_rank) {
      const uint32_t bits = control.bitmaps_in[round % 2][link][local_rank][word];
      *peers.at(local_rank, &peers.control().bitmap[round % 2][source][word]) = bits;
      entering |= bits;
    }
    for (int local_rank = 0; local_rank < peers.size; ++local_rank)
      *peers.at(local_rank, &control.entering[round % 2][source][word]) = entering;
  }
}

}  // namespace detail

// By the block. Returns false on failure.
[[nodiscard]] __device__ inline bool exchange_bitmaps(const PlaceParams& p, const Call& call, int round) {
  if constexpr (kAcrossNodes) {
    if (!detail::put_bitmaps(p, call, round)) return false;
    detail::hand_out_bitmaps(p, round);
  } else {
    detail::push_bitmaps(p, round);
  }
  __syncthreads();

  bool ok = true;
  if (const Peers& peers = p.context.group.peers; warp() == 0) {
    release_writes();  // The block's bitmaps, before the flag.
    signal(peers, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
    ok = wait(p.context, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
  }
  return __syncthreads_and(ok);
}

}  // namespace deep_ep
