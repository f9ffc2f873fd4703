// The part of combine_kernel that runs only across nodes. Each node adds up its own rows for a token on the token's
// gateway, and only that sum crosses the network. The token's owner adds the sums of all nodes into the total.
//
//   on each node:  x --producers--> the gateway's ring --warp group--> links.out --network warp's put--> the owner
//   on the owner:  links.in --warp group--> combined_x
//
// Sums cross in runs (runs.cuh), and a run's put sets the flag `delivered` on the owner. When the owner has computed
// all totals of a span, it sets the flag `released` on the gateways of the next span that uses the link slot. That flag
// is a credit to send, and it also proves to a gateway that its earlier put from the slot has completed. The owner's
// own node produces a sum for every token, even an empty one, so that spans reuse a link slot in order.
#pragma once

#include "device/claim.cuh"
#include "kernels/normal/load_rows.cuh"
#include "kernels/normal/runs.cuh"
#include "kernels/normal/sum_queue.cuh"

namespace deep_ep {

namespace detail {

// Returns by how many chunks the totals trail this node's sums. After loading chunk c of this rank's own tokens, a
// loader loads the total of chunk c - lag, whose sums have had time to cross the network.
//
// A total must come after the last sum of its span, so the lag is at least span - 1. It must come before the first sum
// that needs its slot, so the lag is at most (slots - 1) x span. With one slot a span is one chunk. A quarter of the
// link's slots takes 20 microseconds at 50 GB/s, which covers the latency of a network.
__device__ inline unsigned total_lag(const Transfer& p) { return max(p.links.packets / 4, p.links.span() - 1); }

// A gateway's permission to write one sum into a link slot and send it. Used by the loader warp. The constructor
// already reads the flag once, so that the latency of that load overlaps the loader's wait for the rows.
class LinkCredit {
 public:
  __device__ LinkCredit(const Transfer& p, const Sum& sum)
      : sum_(sum),
        released_(link_control(p.context.group).released[p.links.slot_of(sum.place)]),
        seen_(load_relaxed(&released_.from[sum.link])) {}

  // Waits until the token's owner has granted the credit. The first pass through the link's slots needs none. Returns
  // false on failure.
  [[nodiscard]] __device__ bool await(const Transfer& p, const Call& call) const {
    const uint64_t sequence_number = sequence_number_of_span(p, call, sum_.place);
    return sum_.place < p.links.packets || lanes_where(seen_ >= sequence_number) ||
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
template <class Placement>
[[nodiscard]] __device__ bool load_total(const CombineParams& p, const Call& call, TermPipeline<Placement>& pipeline,
                                         unsigned chunk_index) {
  const Group& group = p.context.group;
  const Packet& packet = p.packet;
  const unsigned token = chunk_index / packet.chunks_per_row, chunk_in_row = chunk_index % packet.chunks_per_row;
  const int own_node = group.topology.node;
  const Run run = Run::of_lane(p, chunk_index);
  const Sum total{Sum::kTotal, uint8_t(from_lane(own_node, run.length)), chunk_index};
  RankSet nodes_left{lanes_where(run.has_chunk)};
  const byte* sum_of_lane =
      p.links.packet(lane() == own_node ? Links::out_ring(group.topology.own_link) : Links::in_ring(lane()), run.place);
  if (!wait(p.context, link_control(group).delivered[p.links.slot_of(chunk_index)], nodes_left,
            sequence_number_of_span(p, call, chunk_index), group.gateways()))
    return false;
  acquire_runs(p, call, chunk_index, nodes_left.without(own_node));
  follow_flags();

  pipeline.begin_writing();
  push_biases(p, pipeline, p.biases, token, chunk_in_row);
  while (nodes_left.any()) {
    const byte* from = from_lane(pop(nodes_left), sum_of_lane);
    pipeline.push(Term::of(chunk_index, {}, Term::kRowAndWeights, !nodes_left.any(), total),
                  [&](byte* to, Barrier& landed) {
                    copy_in(to, from, packet.bytes_on_wire(chunk_in_row), Cache::keep(), landed);
                  });
  }
  pipeline.end_writing();
  return true;
}

// Called by a network warp when a total is done. The last total of a span frees its link slot, and grants a credit to
// each gateway that sends a run of the slot's next span. Lane n signals the gateway on node n.
__device__ inline void finish_total(const Transfer& p, const Call& call, const Sum& total) {
  const Group& group = p.context.group;
  const Topology& topology = group.topology;
  LinkControl& control = link_control(group);
  const unsigned slot = p.links.slot_of(total.place), next = p.links.start_of(total.place) + p.links.packets;
  if (next >= p.route.tokens * p.packet.chunks_per_row) return;
  if (!is_last_done(&control.read[slot][topology.own_link], total.run_length) || Run::of_lane(p, next).length == 0)
    return;
  signal_word(group, &control.released[slot].from[topology.our_link_on[lane()]], topology.gateway[lane()],
              sequence_number_of_span(p, call, next));
}

// Called by a network warp when this node's sum for a chunk is done. The last sum of a run sends the run to the tokens'
// owner, and sets `delivered` there.
__device__ inline void finish_sum(const Transfer& p, const Call& call, const Sum& sum) {
  const Topology& topology = p.context.group.topology;
  LinkControl& control = link_control(p.context.group);
  const unsigned slot = p.links.slot_of(sum.place), start = p.links.start_of(sum.place);
  if (!is_last_written(&control.written[slot][sum.link], sum.run_length)) return;
  const network::Signal delivered{&control.delivered[slot].from[topology.node],
                                  sequence_number_of_span(p, call, start)};
  // This rank is the owner, and reads the sums in place. The fence publishes the reducers' stores to the loaders,
  // which may be in other blocks.
  if (sum.link == topology.own_link) {
    if (lane() == 0) fence_gpu(), store_relaxed(delivered.word, delivered.value);
    return;
  }
  release_writes();  // Makes the reducers' stores visible to the network card before the put reads them.
  network::put_by_warp(p.links.in(topology.node, start), p.links.out(sum.link, start), sum.run_length * p.links.stride,
                       delivered, topology.pe[topology.source[sum.link]]);
}

}  // namespace detail

// The SumSink across nodes (see sum_sink.cuh). The sum of a chunk's rows goes to the link of the token's owner, and
// only the total of the nodes' sums goes to the output.
struct ToLinks {
  using Credit = detail::LinkCredit;
  using Queue = SumQueue;

  // Each chunk of one of this rank's own tokens is followed by the total of an earlier one (see total_lag).
  template <class Placement>
  __device__ static void load_terms(const CombineParams& p, const Call& call, TermPipeline<Placement>& pipeline,
                                    unsigned total_chunks, int warp_group) {
    const Group& group = p.context.group;
    const unsigned own_chunks = p.route.tokens * p.packet.chunks_per_row, lag = min(detail::total_lag(p), own_chunks);

    // The last `lag` totals have no later chunk to follow, so `lag` extra indices are claimed for them.
    for_each_claim(&group.own->progress.consumer_claims, total_chunks + lag, warp_group, [&](unsigned chunk_index) {
      Sum sum{};
      if (chunk_index >= total_chunks) {
        sum = {group.topology.own_link, 0, own_chunks + (chunk_index - total_chunks)};
      } else if (!load_rows<Placement, ToLinks>(p, call, pipeline, chunk_index, total_chunks, sum)) {
        return false;
      }
      const bool total_is_due = sum.link == group.topology.own_link && sum.place >= lag;
      return !total_is_due || detail::load_total<Placement>(p, call, pipeline, sum.place - lag);
    });
  }

  __device__ static void address(const Transfer& p, unsigned entry, unsigned chunk_in_row, Sum& sum) {
    const EntrySource entry_source = p.route.entry_sources()[entry];
    const Run run = Run::of(p, entry_source.nearby, entry_source.token * p.packet.chunks_per_row + chunk_in_row);
    sum = {uint8_t(entry_source.link), uint8_t(run.length), run.place};
  }

  // The biases are on the token's owner, where load_total adds them.
  __device__ static int biases(const CombineParams&) { return 0; }

  __device__ static bool is_from_ring(const Term& term) { return term.link != Sum::kTotal; }
  __device__ static bool is_final(const Term& term) { return term.link == Sum::kTotal; }

  __device__ static bool is_network_warp(const WarpRoles& roles, int warp_in_group) {
    return warp_in_group > roles.reducers;
  }

  // Sends each finished run of this node's sums, and grants credits after each span of totals. The network warps make a
  // warp group's puts and signals, which would otherwise stall the reducers.
  __device__ static void run_network_warp(const Transfer& p, const Call& call, const SumQueue& sum_queue) {
    for (Sum sum; (sum = sum_queue.dequeue()).link != Sum::kNoMore;) {
      sum.link == Sum::kTotal ? detail::finish_total(p, call, sum) : detail::finish_sum(p, call, sum);
    }
  }
};

}  // namespace deep_ep
