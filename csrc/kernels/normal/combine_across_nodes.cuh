// Combine across nodes: each node adds up its own rows for a token, and only that sum crosses.
//
//   y --senders--> the gateway's ring --team--> links.out ==courier's put==> links.in on the owner --team--> out
//
// The put sets `delivered` on the owner. Once a team there has taken the total of all nodes, `released` invites the
// gateways of the slot's next token, which also tells them that their earlier puts from that slot are over. The owner's
// own node has a sum for every token, if only an empty one, which keeps a slot's units in order.
#pragma once

#include "device/pipeline.cuh"
#include "kernels/normal/handshake.cuh"
#include "kernels/normal/sum_queue.cuh"

namespace deep_ep {

// A gatherer that has dealt with a unit of our own takes the total of the one this many earlier, whose sums have had
// time to cross. Less than a lap keeps the order of work: an invitation comes before the unit that waits for it.
__device__ inline unsigned total_lag(const Transfer& p) { return p.links.slots / 2; }

// Our leave to send one sum. Making it takes a first look, which travels while the gatherer waits for the rows.
class LinkCredit {
 public:
  __device__ LinkCredit(const Transfer& p, const Sum& sum)
      : sum_(sum),
        released_(link_control(p.context.group).released[p.links.slot_of(sum.chunk_index)]),
        seen_(kAcrossNodes ? load_relaxed(&released_.from[sum.link]) : 0) {}

  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const uint64_t sequence_number = call.sequence_number(sum_.chunk_index);
    return !kAcrossNodes || sum_.chunk_index < p.links.slots || lanes_where(seen_ >= sequence_number) ||
           wait(p.context, released_, RankSet::only(sum_.link), sequence_number, p.context.group.sources());
  }

 private:
  Sum sum_;
  const Flags& released_;
  uint64_t seen_;
};

// Feeds the summers the biases, and then the sums of the nodes in ascending order.
[[nodiscard]] __device__ inline bool load_total(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                                unsigned chunk_index) {
  const Group& group = p.context.group;
  const Packet& packet = p.packet;
  const unsigned slot = p.links.slot_of(chunk_index), token = chunk_index / packet.chunks_per_row,
                 chunk_in_row = chunk_index % packet.chunks_per_row;
  const int home = group.topology.node;
  RankSet left = p.nodes_of(chunk_index).with(home);
  if (!wait(p.context, link_control(group).delivered[slot], left, call.sequence_number(chunk_index), group.gateways()))
    return false;

#pragma unroll 1
  for (int i = 0; left.any(); ++i) {
    const bool is_bias = i < p.biases;
    const int node = is_bias ? 0 : pop(left);
    const byte* from = is_bias        ? p.bias[i].row(token) + packet.offset_in_row(chunk_in_row)
                       : node == home ? p.links.out(group.topology.own_link, slot)
                                      : p.links.in(node, slot);
    const int bytes = is_bias ? packet.bytes_of_row(chunk_in_row) : packet.bytes_on_wire(chunk_in_row);
    pipeline.push({chunk_index, {}, is_bias ? Term::kRow : Term::kRowAndWeights, !left.any(), Sum::kTotal, chunk_index},
                  [&](byte* to, Barrier& landed) { copy_in(to, from, bytes, Cache::keep(), landed); });
  }
  return true;
}

namespace detail {

__device__ inline void grant_next_credit(const Transfer& p, const Call& call, unsigned chunk_index) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  const unsigned next = chunk_index + p.links.slots;
  if (next >= p.route.tokens * p.packet.chunks_per_row || !p.nodes_of(next).with(topology.node).has(lane())) return;
  uint64_t* released = &link_control(group).released[p.links.slot_of(chunk_index)].from[topology.our_link_on[lane()]];
  signal_word(group, released, topology.gateway[lane()], call.sequence_number(next));
}

__device__ inline void send_sum(const Transfer& p, const Call& call, const Sum& sum) {
  const Topology& topology = p.context.group.topology;
  const unsigned slot = p.links.slot_of(sum.chunk_index);
  uint64_t* delivered = &link_control(p.context.group).delivered[slot].from[topology.node];
  if (sum.link == topology.own_link) {
    if (lane() == 0) store_release_gpu(delivered, call.sequence_number(sum.chunk_index));
    return;
  }
  release_writes();  // The summers', to the network card.
  network::put_by_warp(p.links.in(topology.node, slot), p.links.out(sum.link, slot),
                       p.packet.bytes_on_wire(sum.chunk_index % p.packet.chunks_per_row),
                       {delivered, call.sequence_number(sum.chunk_index)}, topology.pe[topology.source[sum.link]]);
}

}  // namespace detail

// A courier's whole job. It makes all of a team's calls to the network, which would hold up the summers.
__device__ inline void send_sums(const Transfer& p, const Call& call, const SumQueue& sum_queue) {
  for (Sum sum; (sum = sum_queue.take()).link != Sum::kNoMore;) {
    sum.link == Sum::kTotal ? detail::grant_next_credit(p, call, sum.chunk_index) : detail::send_sum(p, call, sum);
  }
}

}  // namespace deep_ep
