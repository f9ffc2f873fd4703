// The part of dispatch_kernel that runs only across nodes. A token crosses the network once for each destination node,
// however many ranks there need it:
//
//   x --network warp--> links.out --put--> links.in on each gateway --producer--> ring --consumers--> recv_x
//
// The put sets the flag `delivered` on the gateway. A producer there answers with the flag `released` once it has
// loaded the packet. That one answer frees the link slot at both ends, because it also proves that the put has read its
// source. The producers on the source itself read links.out directly. The network warps are separate from the producers
// so that they can run ahead, which hides the network's latency.
#pragma once

#include "device/claim.cuh"
#include "device/copy.cuh"
#include "device/stage.cuh"
#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// The RowSource across nodes (see row_source.cuh). It is one chunk of an entry, in a slot of the entry's link.
class FromLinks {
 public:
  __device__ FromLinks(const Transfer& p, unsigned entry, unsigned chunk_in_row, bool exists)
      : FromLinks(p, exists ? p.route.entry_sources()[entry] : EntrySource{}, chunk_in_row) {}

  // Polls once, and returns whether the packet is in the slot. If it is, the acquiring load has made it visible.
  __device__ bool has_arrived(const Transfer& p, const Call& call) const {
    const uint64_t* delivered = &link_control(p.context.group).delivered[slot_].from[link_];
    return !lanes_where(load_acquire(delivered) < call.sequence_number(chunk_index_));
  }

  // Waits until the packet is in the slot. Returns false on failure.
  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const Group& group = p.context.group;
    const Flags& delivered = link_control(group).delivered[slot_];
    return wait(p.context, delivered, RankSet::only(link_), call.sequence_number(chunk_index_), group.sources());
  }

  __device__ void load(const Transfer& p, Stage& stage, unsigned /*entry*/, unsigned chunk_in_row) const {
    stage.load_packet(p.packet, packet(p), chunk_in_row, Cache::stream());
  }

  // Tells the source that it may reuse the slot. Call it only after the packet has been loaded into shared memory.
  __device__ void release(const Transfer& p, const Call& call) const {
    const Group& group = p.context.group;
    uint64_t* released = &link_control(group).released[slot_].from[group.topology.node];
    if (lane() == 0) signal_word(group, released, group.topology.source[link_], call.sequence_number(chunk_index_));
  }

  __device__ int source(const Transfer& p) const { return p.context.group.topology.source[link_]; }

  __device__ static bool is_network_warp(const DispatchParams& p) { return warp() > p.stages.count; }
  __device__ static void run_network_warp(const DispatchParams& p, const Call& call);

 private:
  __device__ FromLinks(const Transfer& p, EntrySource entry_source, unsigned chunk_in_row)
      : link_(entry_source.link),
        chunk_index_(entry_source.token * p.packet.chunks_per_row + chunk_in_row),
        slot_(p.links.slot_of(chunk_index_)) {}

  __device__ const byte* packet(const Transfer& p) const {
    return link_ == p.context.group.topology.own_link ? p.links.out(0, slot_) : p.links.in(link_, slot_);
  }

  int link_;
  unsigned chunk_index_, slot_;
};

namespace detail {

// Assembles the packet for one chunk of a token in global memory. Called by a whole warp.
__device__ inline void write_packet(byte* to, const Packet& packet, const Payload& from, int token, int chunk_in_row) {
  copy_vectors(to, from.rows.row(token) + packet.offset_in_row(chunk_in_row), packet.bytes_of_row(chunk_in_row));
  if (!packet.has_trailer(chunk_in_row)) return;
  copy_words(to + packet.indices_at, from.indices, token);
  copy_words(to + packet.weights_at, from.weights, token);
  copy_words(to + packet.scales_at, from.scales, token);
}

}  // namespace detail

// The main loop of a network warp. It claims chunks of this rank's own tokens, writes each to links.out, and puts it
// from there to the gateway on each of its other destination nodes.
__device__ inline void FromLinks::run_network_warp(const DispatchParams& p, const Call& call) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  LinkControl& control = link_control(group);
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  const unsigned total_chunks = p.route.tokens * chunks_per_row,
                 used_slots = min(unsigned{p.links.slots}, total_chunks);
  const int own_node = topology.node;

  // The loop makes one extra pass through the link slots, which only waits for the last answers. So no `released`
  // signal is still in flight when the next call starts.
  for_each_claim(&group.control().progress.link_claims, total_chunks + used_slots, [&](unsigned chunk_index) {
    const unsigned slot = chunk_index < used_slots ? chunk_index : p.links.slot_of(chunk_index - used_slots),
                   chunk_in_row = chunk_index % chunks_per_row;
    const RankSet nodes = chunk_index < total_chunks ? p.nodes_of(chunk_index) : RankSet{};
    // The slot is free when the nodes that got its previous chunk have released it. This rank's own producers release
    // every chunk, so that chunks reuse a slot in order even when a token goes to no node.
    const RankSet previous_nodes =
        chunk_index < used_slots ? RankSet{} : p.nodes_of(chunk_index - used_slots).with(own_node);
    if (!wait(p.context, control.released[slot], previous_nodes, call.sequence_number(chunk_index - used_slots),
              group.gateways()))
      return false;
    if (chunk_index >= total_chunks) return true;

    byte* packet = p.links.out(0, slot);
    if (nodes.any()) {
      detail::write_packet(packet, p.packet, p.in, chunk_index / chunks_per_row, chunk_in_row);
      release_writes();  // Makes the packet visible to this rank's producers and to the network card.
    }
    if (lane() == 0) store_relaxed(&control.delivered[slot].from[topology.own_link], call.sequence_number(chunk_index));

    for (RankSet nodes_left = nodes.without(own_node); nodes_left.any();) {
      const int node = pop(nodes_left), link = topology.our_link_on[node];
      network::put_by_warp(p.links.in(link, slot), packet, p.packet.bytes_on_wire(chunk_in_row),
                           {&control.delivered[slot].from[link], call.sequence_number(chunk_index)},
                           topology.pe[topology.gateway[node]]);
    }
    return true;
  });
}

}  // namespace deep_ep
