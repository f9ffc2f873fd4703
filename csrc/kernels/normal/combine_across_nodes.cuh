// The part of combine_kernel that runs only across nodes. Each node adds up its own rows for a token on the token's
// gateway, and only that sum crosses the network. The token's owner adds the sums of all nodes into the total.
//
//   on each node:  x --producers--> the gateway's ring --warp group--> links.out --network warp's put--> the owner
//   on the owner:  links.in --warp group--> combined_x
//
// The put sets the flag `delivered` on the owner. When the owner has computed the total, it sets the flag `released` on
// the gateways of the next chunk that uses the link slot. That flag is a credit to send, and it also proves to a
// gateway that its earlier put from the slot has completed. The owner's own node produces a sum for every token, even
// an empty one, so that chunks reuse a link slot in order.
#pragma once

#include "device/claim.cuh"
#include "kernels/normal/load_rows.cuh"
#include "kernels/normal/sum_queue.cuh"

namespace deep_ep {

namespace detail {

// Returns by how many chunks the totals trail this node's sums. After loading chunk c of this rank's own tokens, a
// loader loads the total of chunk c - lag, whose sums have had time to cross the network. The lag must be less than the
// number of link slots, so that each credit is granted earlier in the order of work than the chunk that waits for it.
__device__ inline unsigned total_lag(const Transfer& p) { return p.links.slots / 2; }

// A gateway's permission to write one sum into a link slot and send it. Used by the loader warp. The constructor
// already reads the flag once, so that the latency of that load overlaps the loader's wait for the rows.
class LinkCredit {
 public:
  __device__ LinkCredit(const Transfer& p, const Sum& sum)
      : sum_(sum),
        released_(link_control(p.context.group).released[p.links.slot_of(sum.chunk_index)]),
        seen_(load_relaxed(&released_.from[sum.link])) {}

  // Waits until the token's owner has granted the credit. The first pass through the link's slots needs none. Returns
  // false on failure.
  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const uint64_t sequence_number = call.sequence_number(sum_.chunk_index);
    return sum_.chunk_index < p.links.slots || lanes_where(seen_ >= sequence_number) ||
           wait(p.context, released_, RankSet::only(sum_.link), sequence_number, p.context.group.sources());
  }

 private:
  Sum sum_;
  const Flags& released_;
  uint64_t seen_;
};

// Waits until the sums of all nodes for one chunk of this rank's own tokens have arrived, and pushes the terms of their
// total into the pipeline: first the biases, then the sums in node order. Called by the loader warp. Returns false on
// failure.
[[nodiscard]] __device__ inline bool load_total(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                                unsigned chunk_index) {
  const Group& group = p.context.group;
  const Packet& packet = p.packet;
  const unsigned slot = p.links.slot_of(chunk_index), token = chunk_index / packet.chunks_per_row,
                 chunk_in_row = chunk_index % packet.chunks_per_row;
  const int own_node = group.topology.node;
  RankSet nodes_left = p.nodes_of(chunk_index).with(own_node);
  if (!wait(p.context, link_control(group).delivered[slot], nodes_left, call.sequence_number(chunk_index),
            group.gateways()))
    return false;

#pragma unroll 1
  for (int i = 0; nodes_left.any(); ++i) {
    const bool is_bias = i < p.biases;
    const int node = is_bias ? 0 : pop(nodes_left);
    const byte* from = is_bias            ? p.bias[i].row(token) + packet.offset_in_row(chunk_in_row)
                       : node == own_node ? p.links.out(group.topology.own_link, slot)
                                          : p.links.in(node, slot);
    const int bytes = is_bias ? packet.bytes_of_row(chunk_in_row) : packet.bytes_on_wire(chunk_in_row);
    pipeline.push(
        {chunk_index, {}, is_bias ? Term::kRow : Term::kRowAndWeights, !nodes_left.any(), Sum::kTotal, chunk_index},
        [&](byte* to, Barrier& landed) { copy_in(to, from, bytes, Cache::keep(), landed); });
  }
  return true;
}

// Called by a network warp when the total of `chunk_index` is done, which frees its link slot. Grants a credit to each
// gateway that sends a sum for the slot's next chunk. Lane n signals the gateway on node n.
__device__ inline void grant_next_credit(const Transfer& p, const Call& call, unsigned chunk_index) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  const unsigned next = chunk_index + p.links.slots;
  if (next >= p.route.tokens * p.packet.chunks_per_row || !p.nodes_of(next).with(topology.node).has(lane())) return;
  uint64_t* released = &link_control(group).released[p.links.slot_of(chunk_index)].from[topology.our_link_on[lane()]];
  signal_word(group, released, topology.gateway[lane()], call.sequence_number(next));
}

// Sends this node's sum for one chunk to the token's owner, and sets `delivered` there. Called by a network warp.
__device__ inline void send_sum(const Transfer& p, const Call& call, const Sum& sum) {
  const Topology& topology = p.context.group.topology;
  const unsigned slot = p.links.slot_of(sum.chunk_index);
  uint64_t* delivered = &link_control(p.context.group).delivered[slot].from[topology.node];
  // This rank is the owner, and reads the sum in place. The release store publishes the reducers' stores to the loader,
  // which may be in another block.
  if (sum.link == topology.own_link) {
    if (lane() == 0) store_release_gpu(delivered, call.sequence_number(sum.chunk_index));
    return;
  }
  release_writes();  // Makes the reducers' stores visible to the network card before the put reads them.
  network::put_by_warp(p.links.in(topology.node, slot), p.links.out(sum.link, slot),
                       p.packet.bytes_on_wire(sum.chunk_index % p.packet.chunks_per_row),
                       {delivered, call.sequence_number(sum.chunk_index)}, topology.pe[topology.source[sum.link]]);
}

}  // namespace detail

// The SumSink across nodes (see sum_sink.cuh). The sum of a chunk's rows goes to the link of the token's owner, and
// only the total of the nodes' sums goes to the output.
struct ToLinks {
  using Credit = detail::LinkCredit;
  using Queue = SumQueue;

  // Each chunk of one of this rank's own tokens is followed by the total of an earlier one (see total_lag).
  template <class Placement>
  __device__ static void load_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                    unsigned total_chunks) {
    const Group& group = p.context.group;
    const unsigned own_chunks = p.route.tokens * p.packet.chunks_per_row, lag = min(detail::total_lag(p), own_chunks);

    // The last `lag` totals have no later chunk to follow, so `lag` extra indices are claimed for them.
    for_each_claim(&group.control().progress.consumer_claims, total_chunks + lag, [&](unsigned chunk_index) {
      Sum sum{};
      if (chunk_index >= total_chunks) {
        sum = {group.topology.own_link, own_chunks + (chunk_index - total_chunks)};
      } else if (!load_rows<Placement, ToLinks>(p, call, pipeline, chunk_index, total_chunks, sum)) {
        return false;
      }
      const bool total_is_due = sum.link == group.topology.own_link && sum.chunk_index >= lag;
      return !total_is_due || detail::load_total(p, call, pipeline, sum.chunk_index - lag);
    });
    pipeline.push({0, {}, Term::kStop, true});
  }

  __device__ static void address(const Transfer& p, unsigned entry, unsigned chunk_in_row, Sum& sum) {
    const EntrySource entry_source = p.route.entry_sources()[entry];
    sum = {uint8_t(entry_source.link), entry_source.token * p.packet.chunks_per_row + chunk_in_row};
  }

  // The biases are on the token's owner, where load_total adds them.
  __device__ static int biases(const CombineParams&) { return 0; }

  __device__ static bool is_from_ring(const Term& term) { return term.link != Sum::kTotal; }
  __device__ static bool is_final(const Term& term) { return term.link == Sum::kTotal; }

  __device__ static bool is_network_warp(const WarpRoles& roles, int warp_in_group) {
    return warp_in_group > roles.reducers;
  }

  // Sends each finished sum of this node, and grants credits after each finished total. The network warps make a warp
  // group's puts and signals, which would otherwise stall the reducers.
  __device__ static void run_network_warp(const Transfer& p, const Call& call, const SumQueue& sum_queue) {
    for (Sum sum; (sum = sum_queue.dequeue()).link != Sum::kNoMore;) {
      sum.link == Sum::kTotal ? detail::grant_next_credit(p, call, sum.chunk_index) : detail::send_sum(p, call, sum);
    }
  }
};

}  // namespace deep_ep
