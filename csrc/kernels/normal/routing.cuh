// The Routing template parameter of layout_kernel and route_kernel, which says whose ring a token passes
// through. On one node it is OneNodeRouting. Across nodes it is GatewayRouting (routing_across_nodes.cuh), which has
// the same members.
#pragma once

#include "kernels/normal/bitmaps.cuh"
#include "kernels/normal/numbering.cuh"

namespace deep_ep {

// A token passes through the ring of its source, and its entry there is its own index. So no nodes or entries have to
// be counted or numbered.
struct OneNodeRouting {
  // Counting tokens uses the following.

  // Adds 32 tokens to the counts for each rank and node. Called by a whole warp, in which each lane passes the
  // destination ranks of one token. Returns that token's destination nodes.
  __device__ static RankSet count_members(const Group& group, const GroupSet& token_ranks, int* per_rank,
                                          int* /*per_node*/) {
    if (const int count = __popc(transpose(token_ranks.rank_blocks[0].bits, group.size())))
      atomicAdd(&per_rank[lane()], count);
    return {};
  }

  // Records in the route where one of this rank's own tokens goes.
  __device__ static void store_destinations(const Route& route, int64_t token, const GroupSet& ranks,
                                            RankSet /*nodes*/) {
    route.send_entries()[token] = {ranks.rank_blocks[0], -1};
  }

  // Tells `peer` how many of this rank's tokens are entries on its node. Called by a whole warp.
  __device__ static void write_entries(const RouteParams&, const int* /*per_node*/, int /*peer*/, TokenCounts&) {}
  // Adds up those numbers for RouteSummary::entries. Called by a whole warp, with one lane for each source.
  __device__ static int sum_entries(bool /*is_link*/, const TokenCounts&) { return 0; }

  // The bitmaps of the first round go out with the handshake, which saves a wait for the peers. Called by all warps.
  static constexpr bool kFirstBitmapsComeWithCounts = true;
  __device__ static void send_first_bitmaps(const RouteParams& p, uint64_t call_number) {
    write_bitmaps(p, call_number, 0);
  }

  // Placing rows uses the following.

  // The index in Control::bitmap for a round. The first round has a pair of its own, which calls use in turn as they do
  // the handshakes.
  __device__ static int bitmap_buffer(uint64_t call_number, int round) {
    return round == 0 ? 2 + call_number % 2 : round % 2;
  }

  // Writes this rank's bitmap for each peer into that peer's window. Called by the whole block. Returns false on
  // failure.
  [[nodiscard]] __device__ static bool send_bitmaps(const RouteParams& p, const Call& call, int round) {
    write_bitmaps(p, call.number, round);
    return true;
  }

  // The shared memory that placing rows needs, and where the numbering of received rows lies.
  using Scratch = Numbering;
  __device__ static Numbering& row_numbering(const Group&, Scratch& scratch) { return scratch; }

  // Numbers one source's tokens that are entries on this node. Called by one warp.
  __device__ static void number_entries(const Group&, int /*source*/, int /*round*/) {}

  // Writes the route for the 32 token indices of one bitmap word, from all sources. Called by a whole warp, with one
  // lane for each token index.
  __device__ static void place_word(const RouteParams& p, const Numbering& rows, const int* first_rows, int round,
                                    int word) {
    const Group& group = p.context.group;
    const int token = token_of(round, word);
    // The receive entries are sorted by (token, source), so those of this token index start after those of all lower
    // indices. The first loop finds that position by adding up the ordinals, and the second loop writes the entries.
    int next_receive_entry = 0;
    for_each_source(group, rows, word, [&](int source, TokenBit as_row) {
      if (source != group.peers.rank) next_receive_entry += as_row.ordinal;
    });

    for_each_source(group, rows, word, [&](int source, TokenBit as_row) {
      const int row = as_row.is_set ? first_rows[source] + as_row.ordinal : -1;
      const int entry = token;  // A rank's entries are exactly its own tokens.
      if (as_row.is_set) p.route.source_tokens[row] = token;
      if (source != group.peers.rank) {
        if (as_row.is_set) p.route.receive_entries[next_receive_entry++] = {entry, source, row, source};
      } else if (as_row.is_set) {
        p.route.send_entries()[entry].own_row = row;
      }
    });
  }

 private:
  __device__ static void write_bitmaps(const RouteParams& p, uint64_t call_number, int round) {
    const Peers& peers = p.context.group.peers;
    uint32_t* bitmap = peers.control().bitmap[bitmap_buffer(call_number, round)][peers.rank];
    // The last warps take the first words, because in the first round the others are busy with the counts.
    for (int word = warps() - 1 - warp(); word < kBitmapWords; word += warps()) {
      const int64_t token = token_of(round, word);
      const unsigned ranks = token < p.route.tokens ? p.route.send_entries()[token].ranks.bits : 0;
      const unsigned bits = lanes_where(ranks) ? transpose(ranks, peers.size) : 0;
      if (lane() < peers.size) *peers.at(lane(), bitmap + word) = bits;
    }
  }

  // Calls `visit(source, as_row)` for every source in rank order. `as_row` is the bit of this lane's token in the
  // bitmap of rows that this rank receives from the source.
  template <class Visit>
  __device__ static void for_each_source(const Group& group, const Numbering& rows, int word, Visit visit) {
    const uint2 row = lane() < group.size() ? load_word(rows, 0, word) : uint2{};
#pragma unroll 1
    for (int source = 0; source < group.size(); ++source) visit(source, token_bit(row, source));
  }
};

}  // namespace deep_ep
