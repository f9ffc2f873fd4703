// The bitmap exchange of place_kernel, from which every rank learns which tokens it receives from each source. A source
// sends each destination a bitmap with one bit for each of its tokens, in rounds of Numbering::kTokens tokens. Across
// nodes, a source sends the bitmaps for a whole node to its gateway there, which distributes them.
//
// The bitmap buffers come in pairs, indexed by the parity of the round, and need no acknowledgement. A rank finishes a
// round only when it has the bitmaps of all sources, and each source sends them only after it has finished the previous
// round. So the previous round's buffers have been read by then, and the next round may overwrite them.
#pragma once

#include "kernels/normal/handshake.cuh"

namespace deep_ep {

namespace detail {

// Returns the index of the token that this lane handles in one word of a round's bitmap.
__device__ inline int64_t token_of(int round, int word) {
  return int64_t{round} * Numbering::kTokens + word * kWarpSize + lane();
}

// On one node: writes this rank's bitmap for each peer into that peer's window. Called by the whole block.
__device__ inline void push_bitmaps(const PlaceParams& p, int round) {
  const Peers& peers = p.context.group.peers;
  for (int word = warp(); word < kBitmapWords; word += warps()) {
    const int64_t token = token_of(round, word);
    const unsigned bits = transpose(token < p.route.tokens ? p.route.send_entries()[token].ranks.bits : 0, peers.size);
    if (lane() < peers.size) *peers.at(lane(), &peers.control().bitmap[round % 2][peers.rank][word]) = bits;
  }
}

// Across nodes: builds this rank's bitmaps for all ranks, sends each node's to the gateway there, and waits for those
// of the sources that this rank is the gateway of. Called by the whole block. Returns false on failure.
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
  // The bitmaps for this rank's own node went straight into `in`. All warps must finish before any bitmap is sent.
  __syncthreads();

  // Warp n sends to node n. The warp of this rank's own node has nothing to send, so it waits for the incoming bitmaps.
  bool ok = true;
  if (const int node = warp(); node == topology.node) {
    const RankSet links = RankSet::first(topology.links).without(topology.own_link);
    ok = wait(p.context, landed, links, call.sequence_number(round), group.sources());
  } else if (node < topology.nodes) {
    const int link = topology.our_link_on[node];
    release_writes();  // Makes the block's bitmaps visible to the network card before the put reads them.
    network::put_by_warp(in[link], out[node], topology.node_size[node] * sizeof(out[node][0]),
                         {&landed.from[link], call.sequence_number(round)}, topology.pe[topology.gateway[node]]);
  }
  return __syncthreads_and(ok);
}

// Across nodes: forwards the bitmaps that this rank holds as a gateway. For each link, every rank of the node gets its
// own bitmap, and the bitmap `entering` of the source's tokens that pass through this gateway's ring. Called by the
// whole block.
__device__ inline void distribute_bitmaps(const PlaceParams& p, int round) {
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

}  // namespace detail

// Runs one round of the exchange. Afterwards Control::bitmap[round % 2] holds this rank's bitmap from every source.
// Called by the whole block. Returns false on failure.
[[nodiscard]] __device__ inline bool exchange_bitmaps(const PlaceParams& p, const Call& call, int round) {
  if constexpr (kAcrossNodes) {
    if (!detail::put_bitmaps(p, call, round)) return false;
    detail::distribute_bitmaps(p, round);
  } else {
    detail::push_bitmaps(p, round);
  }
  __syncthreads();

  bool ok = true;
  if (const Peers& peers = p.context.group.peers; warp() == 0) {
    release_writes();  // A peer that sees the flag must also see the bitmaps that this block wrote.
    signal(peers, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
    ok = wait(p.context, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
  }
  return __syncthreads_and(ok);
}

}  // namespace deep_ep
