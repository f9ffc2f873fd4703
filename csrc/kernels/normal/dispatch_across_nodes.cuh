// The part of dispatch_kernel that runs only across nodes. A token crosses the network once for each destination node,
// however many ranks there need it, and as part of a run (runs.cuh):
//
//   x --network warps--> links.out --put--> links.in on each gateway --producers--> ring --consumers--> recv_x
//
// The put sets the flag `delivered` on the gateway. The producer there that loads the run's last packet answers with
// the flag `released`. That one answer frees the link slot at both ends, because it also proves that the put has read
// its source. The producers on the source itself read x directly. The network warps are separate from the producers so
// that they can run ahead, which hides the network's latency.
#pragma once

#include "device/claim.cuh"
#include "device/stage.cuh"
#include "kernels/normal/runs.cuh"

namespace deep_ep {

// The RowSource across nodes (see row_source.cuh). It is one chunk of an entry: in a slot of the entry's link, or in
// the input if the token is this rank's own.
class FromLinks {
 public:
  static constexpr float kProducerCost = 1.8f;  // A producer also polls and answers the link.

  __device__ FromLinks(const Transfer& p, unsigned entry, unsigned chunk_in_row, bool exists) {
    const EntrySource entry_source = exists ? p.route.entry_sources()[entry] : EntrySource{};
    const Run run = Run::of(p, entry_source.nearby, entry_source.token * p.packet.chunks_per_row + chunk_in_row);
    link_ = entry_source.link, run_length_ = run.length, place_ = run.place;
  }

  // Polls once, and returns whether the packet is in the slot. If it is, the acquiring load has made it visible.
  __device__ bool has_arrived(const Transfer& p, const Call& call) const {
    if (is_own(p)) return true;
    if (p.context.group.sees_puts_late()) return false;  // Only `await` makes the packet visible.
    return !lanes_where(load_acquire(&delivered(p).from[link_]) < sequence_number_of_span(p, call, place_));
  }

  // Waits until the packet is in the slot. Returns false on failure.
  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const RankSet link = RankSet::only(link_);
    if (!wait(p.context, delivered(p), link, sequence_number_of_span(p, call, place_), p.context.group.sources()))
      return false;
    acquire_runs(p, call, place_, link);
    return true;
  }

  __device__ void load(const Transfer& p, Stage& stage, unsigned /*entry*/, unsigned chunk_in_row) const {
    if (!is_own(p)) return stage.load_packet(p.packet, p.links.in(link_, place_), chunk_in_row, Cache::stream());
    const int token = place_ / p.packet.chunks_per_row;  // On the own link, a place is a chunk index.
    stage.load_token(p.packet, p.in, token, chunk_in_row);
  }

  // Counts the packet as read, and after the run's last tells the source that it may reuse the slot. Call it only after
  // the packet has been loaded into shared memory.
  __device__ void release(const Transfer& p, const Call& call) const {
    const Group& group = p.context.group;
    LinkControl& control = link_control(group);
    const unsigned slot = p.links.slot_of(place_);
    if (is_own(p) || !is_last_done(&control.read[slot][link_], run_length_) || lane() != 0) return;
    signal_word(group, &control.released[slot].from[group.topology.node], source(p),
                sequence_number_of_span(p, call, place_));
  }

  __device__ int source(const Transfer& p) const { return p.context.group.topology.source[link_]; }

  __device__ static bool is_network_warp(const DispatchParams& p) { return warp() > p.stages.count; }
  __device__ static void run_network_warp(const DispatchParams& p, const Call& call);

 private:
  __device__ bool is_own(const Transfer& p) const { return link_ == p.context.group.topology.own_link; }
  __device__ const Flags& delivered(const Transfer& p) const {
    return link_control(p.context.group).delivered[p.links.slot_of(place_)];
  }

  int link_, run_length_;
  unsigned place_;
};

namespace detail {

// Assembles the packet for one chunk of this rank's tokens, once for each of `nodes`. Lane n passes the address for
// node n. Called by a whole warp.
__device__ inline void write_packets(const Transfer& p, RankSet nodes, byte* to, unsigned chunk_index) {
  const Packet& packet = p.packet;
  const unsigned token = chunk_index / packet.chunks_per_row, chunk_in_row = chunk_index % packet.chunks_per_row;
  const byte* from = p.in.rows.row(token) + packet.offset_in_row(chunk_in_row);
#pragma unroll 1
  while (nodes.any()) {
    byte* target = from_lane(pop(nodes), to);
    // The chunk stays in the cache for the other nodes.
    copy_vectors(target, from, packet.bytes_of_row(chunk_in_row), nodes.any() ? Cache::keep() : Cache::stream());
    if (!packet.has_trailer(chunk_in_row)) continue;
    copy_words(target + packet.indices_at, p.in.indices, token);
    copy_words(target + packet.weights_at, p.in.weights, token);
    copy_words(target + packet.scales_at, p.in.scales, token);
  }
}

// Waits until the nodes that got a run of the span of `chunk_index` have released it. This rank itself releases every
// span when it has written it, so that spans reuse a slot in order even when they go to no node. Returns false on
// failure.
[[nodiscard]] __device__ inline bool await_answers(const Transfer& p, const Call& call, unsigned chunk_index) {
  const Group& group = p.context.group;
  const RankSet nodes{lanes_where(Run::of_lane(p, chunk_index).length != 0)};
  return wait(p.context, link_control(group).released[p.links.slot_of(chunk_index)], nodes,
              sequence_number_of_span(p, call, chunk_index), group.gateways());
}

// Puts the runs of the span of `chunk_index` to the gateways. Lane n passes the length of the run for node n.
__device__ inline void send_runs(const Transfer& p, const Call& call, unsigned chunk_index, int length) {
  const Topology& topology = p.context.group.topology;
  LinkControl& control = link_control(p.context.group);
  const unsigned slot = p.links.slot_of(chunk_index), start = p.links.start_of(chunk_index);
  const uint64_t number = sequence_number_of_span(p, call, chunk_index);
  release_writes();  // Makes all warps' packets visible to the network card.
  if (lane() == 0) store_relaxed(&control.released[slot].from[topology.node], number);

  for (RankSet nodes = RankSet{lanes_where(length != 0)}.without(topology.node); nodes.any();) {
    const int node = pop(nodes), link = topology.our_link_on[node];
    network::put_by_warp(p.links.in(link, start), p.links.out(node, start), from_lane(node, length) * p.links.stride,
                         {&control.delivered[slot].from[link], number}, topology.pe[topology.gateway[node]]);
  }
}

}  // namespace detail

// The main loop of a network warp. It claims chunks of this rank's own tokens, and writes each into the run of every
// other node that it goes to. The warp that finishes a span sends its runs.
__device__ inline void FromLinks::run_network_warp(const DispatchParams& p, const Call& call) {
  const Group& group = p.context.group;
  const Links& links = p.links;
  const int own_node = group.topology.node;
  const unsigned total_chunks = p.route.tokens * p.packet.chunks_per_row,
                 used_slots = min(unsigned{links.slots}, ceil_div(total_chunks, links.span()));

  // The loop has an extra item for each slot, which only waits for the last answers. So no `released` signal is still
  // in flight when the next call starts.
  const int network_warp = warp() - p.stages.count - 1;
  for_each_claim(&group.own->progress.link_claims, total_chunks + used_slots, network_warp, [&](unsigned chunk_index) {
    if (chunk_index >= total_chunks)
      return detail::await_answers(p, call, total_chunks - 1 - (chunk_index - total_chunks) * links.span());

    const Run run = Run::of_lane(p, chunk_index);
    if (chunk_index >= links.packets && !detail::await_answers(p, call, chunk_index - links.packets)) return false;
    detail::write_packets(p, RankSet{lanes_where(run.has_chunk)}.without(own_node), links.out(lane(), run.place),
                          chunk_index);
    uint32_t* written = &link_control(group).written[links.slot_of(chunk_index)][group.topology.own_link];
    if (is_last_written(written, from_lane(own_node, run.length))) detail::send_runs(p, call, chunk_index, run.length);
    return true;
  });
}

}  // namespace deep_ep
