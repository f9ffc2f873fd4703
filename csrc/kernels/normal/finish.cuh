// Combine across nodes: each node adds up its own rows for a token, and only that sum crosses.
//
//   y --senders--> the gateway's ring --team--> links.out ==courier's put==> links.in on the owner --team--> out
//
// The put sets `delivered` on the owner. Once a team there has taken the total of all nodes, `released` invites the
// gateways of the slot's next token, which also tells them that their earlier puts from that slot are over. The owner's
// own node has a sum for every token, if only an empty one, which keeps a slot's units in order.
#pragma once

#include "device/pipeline.cuh"
#include "kernels/normal/handover.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// A gatherer that has dealt with a unit of our own takes the total of the one this many earlier, whose sums have had
// time to cross. Less than a lap keeps the order of work: an invitation comes before the unit that waits for it.
__device__ inline unsigned total_lag(const Transfer& p) { return p.links.slots / 2; }

// Our leave to send one sum. Making it takes a first look, which travels while the gatherer waits for the rows.
class Invitation {
 public:
  __device__ Invitation(const Transfer& p, const Sum& sum)
      : sum_(sum),
        released_(link_control(p.context.group).released[p.links.slot_of(sum.unit)]),
        seen_(kAcrossNodes ? load_relaxed(&released_.from[sum.link]) : 0) {}

  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const uint64_t stamp = call.stamp(sum_.unit);
    return !kAcrossNodes || sum_.unit < p.links.slots || lanes_where(seen_ >= stamp) ||
           wait(p.context, released_, RankSet::only(sum_.link), stamp, p.context.group.sources());
  }

 private:
  Sum sum_;
  const Flags& released_;
  uint64_t seen_;
};

// Feeds the summers the biases, and then the sums of the nodes in ascending order.
[[nodiscard]] __device__ inline bool gather_total(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                                  unsigned unit) {
  const Group& group = p.context.group;
  const Packet& packet = p.packet;
  const unsigned slot = p.links.slot_of(unit), token = unit / packet.pieces, piece = unit % packet.pieces;
  const int home = group.directory.node;
  RankSet left = p.nodes_of(unit).with(home);
  if (!wait(p.context, link_control(group).delivered[slot], left, call.stamp(unit), group.gateways())) return false;

#pragma unroll 1
  for (int i = 0; left.any(); ++i) {
    const bool is_bias = i < p.biases;
    const int node = is_bias ? 0 : pop(left);
    const byte* from = is_bias        ? p.bias[i].row(token) + packet.offset_in_row(piece)
                       : node == home ? p.links.out(group.directory.own_link, slot)
                                      : p.links.in(node, slot);
    const int bytes = is_bias ? packet.bytes_of_row(piece) : packet.bytes_on_wire(piece);
    pipeline.push({unit, {}, is_bias ? Term::kRow : Term::kRowAndWeights, !left.any(), Sum::kTotal, unit},
                  [&](byte* to, Barrier& landed) { copy_in(to, from, bytes, Cache::keep(), landed); });
  }
  return true;
}

namespace detail {

__device__ inline void invite_next(const Transfer& p, const Call& call, unsigned unit) {
  const Group& group = p.context.group;
  const Directory& directory = group.directory;
  const unsigned next = unit + p.links.slots;
  if (next >= p.route.tokens * p.packet.pieces || !p.nodes_of(next).with(directory.node).has(lane())) return;
  uint64_t* released = &link_control(group).released[p.links.slot_of(unit)].from[directory.our_link_on[lane()]];
  signal_word(group, released, directory.gateway[lane()], call.stamp(next));
}

__device__ inline void send_sum(const Transfer& p, const Call& call, const Sum& sum) {
  const Directory& directory = p.context.group.directory;
  const unsigned slot = p.links.slot_of(sum.unit);
  uint64_t* delivered = &link_control(p.context.group).delivered[slot].from[directory.node];
  if (sum.link == directory.own_link) {
    if (lane() == 0) store_release_gpu(delivered, call.stamp(sum.unit));
    return;
  }
  release_writes();  // The summers', to the network card.
  network::put_by_warp(p.links.in(directory.node, slot), p.links.out(sum.link, slot),
                       p.packet.bytes_on_wire(sum.unit % p.packet.pieces), {delivered, call.stamp(sum.unit)},
                       directory.pe[directory.source[sum.link]]);
}

}  // namespace detail

// A courier's whole job. It makes all of a team's calls to the network, which would hold up the summers.
__device__ inline void carry_sums(const Transfer& p, const Call& call, const Handover& handover) {
  for (Sum sum; (sum = handover.take()).link != Sum::kNoMore;) {
    sum.link == Sum::kTotal ? detail::invite_next(p, call, sum.unit) : detail::send_sum(p, call, sum);
  }
}

}  // namespace deep_ep
