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
class LinkReader {
 public:
  __device__ LinkReader(const Transfer& p, EntrySource origin, unsigned chunk_in_row)
      : p_(p),
        link_(origin.link),
        chunk_index_(origin.token * p.packet.chunks_per_row + chunk_in_row),
        slot_(p.links.slot_of(chunk_index_)) {}

  __device__ bool has_arrived(const Call& call) const {
    const uint64_t* delivered = &link_control(p_.context.group).delivered[slot_].from[link_];
    return !lanes_where(load_acquire(delivered) < call.sequence_number(chunk_index_));
  }

  [[nodiscard]] __device__ bool await(const Call& call) const {
    const Group& group = p_.context.group;
    const Flags& delivered = link_control(group).delivered[slot_];
    return wait(p_.context, delivered, RankSet::only(link_), call.sequence_number(chunk_index_), group.sources());
  }

  __device__ int source() const {
    return kAcrossNodes ? p_.context.group.topology.source[link_] : p_.context.group.rank();
  }

  __device__ const byte* packet() const {
    return link_ == p_.context.group.topology.own_link ? p_.links.out(0, slot_) : p_.links.in(link_, slot_);
  }

  // Once the packet is in shared memory.
  __device__ void release(const Call& call) const {
    const Group& group = p_.context.group;
    uint64_t* released = &link_control(group).released[slot_].from[group.topology.node];
    if (lane() == 0) signal_word(group, released, group.topology.source[link_], call.sequence_number(chunk_index_));
  }

 private:
  const Transfer& p_;
  int link_;
  unsigned chunk_index_, slot_;
};

namespace detail {

__device__ inline void pack(byte* to, const Packet& packet, const Payload& from, int token, int chunk_in_row) {
  copy_vectors(to, from.rows.row(token) + packet.offset_in_row(chunk_in_row), packet.bytes_of_row(chunk_in_row));
  if (!packet.has_trailer(chunk_in_row)) return;
  copy_words(to + packet.indices_at, from.indices, token);
  copy_words(to + packet.weights_at, from.weights, token);
  copy_words(to + packet.scales_at, from.scales, token);
}

}  // namespace detail

__device__ inline void send_tokens_to_gateways(const Transfer& p, const Call& call) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  LinkControl& control = link_control(group);
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  const unsigned total_chunks = p.route.tokens * chunks_per_row, lap = min(unsigned{p.links.slots}, total_chunks);
  const int home = topology.node;

  // One lap more than there are units: it only waits, so that no answer is still on its way when the next call starts.
  for_each_claim(&group.control().progress.link_claims, total_chunks + lap, [&](unsigned chunk_index) {
    const unsigned slot = chunk_index < lap ? chunk_index : p.links.slot_of(chunk_index - lap),
                   chunk_in_row = chunk_index % chunks_per_row;
    const RankSet nodes = chunk_index < total_chunks ? p.nodes_of(chunk_index) : RankSet{};
    // Our own node answers for every unit. That keeps a slot's units in order even if one goes nowhere.
    const RankSet last_nodes = chunk_index < lap ? RankSet{} : p.nodes_of(chunk_index - lap).with(home);
    if (!wait(p.context, control.released[slot], last_nodes, call.sequence_number(chunk_index - lap), group.gateways()))
      return false;
    if (chunk_index >= total_chunks) return true;

    byte* packet = p.links.out(0, slot);
    if (nodes.any()) {
      detail::pack(packet, p.packet, p.in, chunk_index / chunks_per_row, chunk_in_row);
      release_writes();  // To our stagers, and to the network card.
    }
    if (lane() == 0) store_relaxed(&control.delivered[slot].from[topology.own_link], call.sequence_number(chunk_index));

    for (RankSet left = nodes.without(home); left.any();) {
      const int node = pop(left), link = topology.our_link_on[node];
      network::put_by_warp(p.links.in(link, slot), packet, p.packet.bytes_on_wire(chunk_in_row),
                           {&control.delivered[slot].from[link], call.sequence_number(chunk_index)},
                           topology.pe[topology.gateway[node]]);
    }
    return true;
  });
}

}  // namespace deep_ep
