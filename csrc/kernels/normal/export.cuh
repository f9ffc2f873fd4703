// Dispatch across nodes: a token crosses to a node once, however many ranks there want it.
//
//   x --exporter--> links.out ==put==> links.in on each gateway --stager--> ring --pullers--> recv_x
//
// The put sets `delivered` on the gateway, whose stager answers with `released` once it has the packet. That one answer
// frees the slot at both ends: the put has certainly read its source. The source's own stagers read links.out directly.
// Exporters are warps of their own, so that they run ahead by the network's latency and no stager has to sit it out.
#pragma once

#include "device/claim.cuh"
#include "device/copy.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// A stager's side.
class Import {
 public:
  __device__ Import(const Transfer& p, Origin origin, unsigned piece)
      : p_(p), link_(origin.link), unit_(origin.token * p.packet.pieces + piece), slot_(p.links.slot_of(unit_)) {}

  __device__ bool has_come(const Call& call) const {
    const uint64_t* delivered = &link_control(p_.context.group).delivered[slot_].from[link_];
    return !lanes_where(load_acquire(delivered) < call.stamp(unit_));
  }

  [[nodiscard]] __device__ bool await(const Call& call) const {
    const Group& group = p_.context.group;
    const Flags& delivered = link_control(group).delivered[slot_];
    return wait(p_.context, delivered, RankSet::only(link_), call.stamp(unit_), group.sources());
  }

  __device__ int source() const {
    return kAcrossNodes ? p_.context.group.directory.source[link_] : p_.context.group.rank();
  }

  __device__ const byte* packet() const {
    return link_ == p_.context.group.directory.own_link ? p_.links.out(0, slot_) : p_.links.in(link_, slot_);
  }

  // Once the packet is in shared memory.
  __device__ void release(const Call& call) const {
    const Group& group = p_.context.group;
    uint64_t* released = &link_control(group).released[slot_].from[group.directory.node];
    if (lane() == 0) signal_word(group, released, group.directory.source[link_], call.stamp(unit_));
  }

 private:
  const Transfer& p_;
  int link_;
  unsigned unit_, slot_;
};

namespace detail {

__device__ inline void pack(byte* to, const Packet& packet, const Payload& from, int token, int piece) {
  copy_vectors(to, from.rows.row(token) + packet.offset_in_row(piece), packet.bytes_of_row(piece));
  if (!packet.has_trailer(piece)) return;
  copy_words(to + packet.indices_at, from.indices, token);
  copy_words(to + packet.weights_at, from.weights, token);
  copy_words(to + packet.scales_at, from.scales, token);
}

}  // namespace detail

__device__ inline void export_tokens(const Transfer& p, const Call& call) {
  const Group& group = p.context.group;
  const Directory& directory = group.directory;
  LinkControl& control = link_control(group);
  const Divisor& pieces = p.packet.pieces;
  const unsigned units = p.route.tokens * pieces, lap = min(unsigned{p.links.slots}, units);
  const int home = directory.node;

  // One lap more than there are units: it only waits, so that no answer is still on its way when the next call starts.
  for_each_claim(&group.control().progress.link_claims, units + lap, [&](unsigned unit) {
    const unsigned slot = unit < lap ? unit : p.links.slot_of(unit - lap), piece = unit % pieces;
    const RankSet nodes = unit < units ? p.nodes_of(unit) : RankSet{};
    // Our own node answers for every unit. That keeps a slot's units in order even if one goes nowhere.
    const RankSet last_nodes = unit < lap ? RankSet{} : p.nodes_of(unit - lap).with(home);
    if (!wait(p.context, control.released[slot], last_nodes, call.stamp(unit - lap), group.gateways())) return false;
    if (unit >= units) return true;

    byte* packet = p.links.out(0, slot);
    if (nodes.any()) {
      detail::pack(packet, p.packet, p.in, unit / pieces, piece);
      release_writes();  // To our stagers, and to the network card.
    }
    if (lane() == 0) store_relaxed(&control.delivered[slot].from[directory.own_link], call.stamp(unit));

    for (RankSet left = nodes.without(home); left.any();) {
      const int node = pop(left), link = directory.our_link_on[node];
      network::put_by_warp(p.links.in(link, slot), packet, p.packet.bytes_on_wire(piece),
                           {&control.delivered[slot].from[link], call.stamp(unit)},
                           directory.pe[directory.gateway[node]]);
    }
    return true;
  });
}

}  // namespace deep_ep
