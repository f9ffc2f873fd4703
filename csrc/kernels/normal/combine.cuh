// Combine: push into a small ring, sum from L2.
//
//   x --sender on each expert rank--> the owner's ring --gatherer--> shared memory --summers--> combined_x
//
// A sender pushes a row into its part of the token's slot on the token's owner, and sets `filled` there. Once all parts
// are in, a gatherer feeds them to its team's summers in rank order. As soon as the last has landed, `vacated` invites
// the senders of the slot's next token.
//
// Across nodes the ring is that of the token's gateway, and a team's sum goes on to the owner
// (combine_across_nodes.cuh).
#pragma once

#include "device/claim.cuh"
#include "device/pipeline.cuh"
#include "device/sum.cuh"
#include "kernels/normal/combine_across_nodes.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/signal_warp.cuh"

namespace deep_ep {

namespace detail {

template <class Placement>
__device__ void produce_rows(const CombineParams& p, const Call& call, SignalQueue& signals, unsigned receive_entries) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  Stage stage(p.stages, warp());
  PendingSignal pending(signals);

  for_each_claim(&control.progress.producer_claims, receive_entries * chunks_per_row, [&](unsigned index) {
    const ReceiveEntry receive_entry = p.route.receive_entries[index / chunks_per_row];
    const unsigned chunk_in_row = index % chunks_per_row,
                   chunk_index = receive_entry.entry * chunks_per_row + chunk_in_row,
                   slot = p.ring.slot_of(chunk_index);
    const RankSet owner = RankSet::only(receive_entry.local_rank);

    typename Placement::Rows rows(p, receive_entry.row, Compact::Rows::part_of(peers.rank, receive_entry.local_rank));
    if (rows.any()) stage.load_row(p.packet, p.in, receive_entry.row, rows.row(), chunk_in_row);
    pending.flush();
    const bool ok =
        chunk_index < p.ring.slots || wait(p.context, control.vacated[slot], owner, call.sequence_number(chunk_index));
    if (rows.any()) stage.await_load();
    if (!ok) return false;

    if constexpr (Placement::kExpanded) {
      if (lane() == 0) *peers.at(receive_entry.local_rank, &control.parts[slot][peers.rank]) = rows.parts();
    }
    while (rows.any()) {
      stage.store_packet(p.packet, peers.at(receive_entry.local_rank, p.ring.part(slot, rows.part())), chunk_in_row);
      if (!rows.advance()) break;
      stage.load_row(p.packet, p.in, receive_entry.row, rows.row(), chunk_in_row);
      stage.await_load();
    }
    pending.add(chunk_index, owner);
    return true;
  });
}

// Feeds the summers one unit of our ring.
template <class Placement>
[[nodiscard]] __device__ bool load_rows(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                        unsigned chunk_index, unsigned total_chunks, Sum& sum) {
  const Peers& peers = p.context.group.peers;
  const Packet& packet = p.packet;
  const unsigned slot = p.ring.slot_of(chunk_index), entry = chunk_index / packet.chunks_per_row,
                 chunk_in_row = chunk_index % packet.chunks_per_row;
  const unsigned next_chunk_index = chunk_index + p.ring.slots;
  const SendEntry send_entry = p.route.send_entries()[entry];
  const RankSet members = send_entry.ranks;
  const RankSet next_members = next_chunk_index < total_chunks
                                   ? p.route.send_entries()[next_chunk_index / packet.chunks_per_row].ranks
                                   : RankSet{};
  const int offset = packet.offset_in_row(chunk_in_row), row_bytes = packet.bytes_of_row(chunk_in_row);
  if constexpr (kAcrossNodes) {
    const EntrySource origin = p.route.entry_sources()[entry];
    sum = {uint8_t(origin.link), origin.token * packet.chunks_per_row + chunk_in_row};
  }

  // Our own word says that the slot's previous unit is done. That keeps them in order even if this one has no sender.
  const RankSet awaited = chunk_index < p.ring.slots ? members.without(peers.rank) : members.with(peers.rank);
  const LinkCredit credit(p, sum);
  typename Placement::Rows own_rows(p, send_entry.own_row, 0);
  if (!wait(p.context, peers.control().filled[slot], awaited, call.sequence_number(chunk_index)) ||
      !credit.await(p, call))
    return false;

#pragma unroll 1
  for (int i = 0; !kAcrossNodes && i < p.biases; ++i) {
    pipeline.push({chunk_index, {}, Term::kRow, false}, [&](byte* to, Barrier& landed) {
      copy_in(to, p.bias[i].row(entry) + offset, row_bytes, Cache::stream(), landed);
    });
  }

  // Lane r has the parts that rank r has filled. Compact rows need no such list: a rank has one.
  RankSet parts{}, left = members;
  if constexpr (Placement::kExpanded) {
    if (members.has(lane())) parts = lane() == peers.rank ? own_rows.parts() : peers.control().parts[slot][lane()];
    left = {lanes_where(parts.any())};
  }

  if (!left.any()) pipeline.push({chunk_index, next_members, Term::kNothing, true, sum.link, sum.chunk_index});
  while (left.any()) {
    const int sender = pop(left);
    const bool own = sender == peers.rank;
    RankSet rest = Placement::kExpanded ? from_lane(sender, parts) : RankSet{};
    Term::Kind kind = Term::kRowAndWeights;  // A rank's weights count once, however many rows it has.
    do {
      const int part = Placement::kExpanded ? pop(rest) : Compact::Rows::part_of(sender, peers.rank);
      const byte* from = own ? p.in.rows.row(own_rows.row()) + offset : p.ring.part(slot, part);
      pipeline.push({chunk_index, next_members, kind, !left.any() && !rest.any(), sum.link, sum.chunk_index},
                    [&](byte* to, Barrier& landed) {
                      if (own && packet.has_trailer(chunk_in_row))
                        copy_words_in(to + packet.weights_at, p.in.weights, send_entry.own_row, landed);
                      copy_in(to, from, own ? row_bytes : packet.bytes_on_wire(chunk_in_row),
                              own ? Cache::stream() : Cache::keep(), landed);
                    });
      if (own) own_rows.advance();
      kind = Term::kRow;
    } while (rest.any());
  }
  return true;
}

template <class Placement>
__device__ void load_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned total_chunks) {
  const Group& group = p.context.group;
  const unsigned own_chunks = p.route.tokens * p.packet.chunks_per_row,
                 lag = kAcrossNodes ? min(total_lag(p), own_chunks) : 0;

  // The last few totals have no later unit to follow, and so are claimed on their own.
  for_each_claim(&group.control().progress.consumer_claims, total_chunks + lag, [&](unsigned chunk_index) {
    Sum sum{};
    if (kAcrossNodes && chunk_index >= total_chunks) {
      sum = {group.topology.own_link, own_chunks + (chunk_index - total_chunks)};
    } else if (!load_rows<Placement>(p, call, pipeline, chunk_index, total_chunks, sum)) {
      return false;
    }
    const bool is_due = kAcrossNodes && sum.link == group.topology.own_link && sum.chunk_index >= lag;
    return !is_due || load_total(p, call, pipeline, sum.chunk_index - lag);
  });
  pipeline.push({0, {}, Term::kStop, true});
}

// Invites the senders of the unit that takes over the slot of `done`, and our own gatherer of it.
__device__ inline void release_slot(const CombineParams& p, const Call& call, const Term& done, unsigned total_chunks) {
  const Peers& peers = p.context.group.peers;
  const unsigned slot = p.ring.slot_of(done.chunk_index), next = done.chunk_index + p.ring.slots;
  if (next >= total_chunks) return;
  signal(peers, peers.control().vacated[slot], done.next_members.without(peers.rank), call.sequence_number(next));
  signal(peers, peers.control().filled[slot], RankSet::only(peers.rank), call.sequence_number(next));
}

// Summer number `summer` of a team owns one stretch of every piece. The first also adds up the weights.
template <class T>
__device__ void reduce_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned total_chunks,
                             int reducer, SumQueue sum_queue) {
  constexpr int kVectors = WarpRoles::kVectorsPerReducer, kStep = kWarpSize * kVectorBytes;
  const Packet& packet = p.packet;
  const int start = reducer * kVectors * kStep + lane() * kVectorBytes;
  const bool has_weight = reducer == 0 && lane() < p.in.weights.words();

  while (true) {
    VectorSum<T> sums[kVectors];
    float weight = 0;
    Term term;
    do {
      term = pipeline.front();
      if (term.kind == Term::kStop) return sum_queue.close();
      if (term.last && term.is_from_ring() && reducer == p.roles.reducers - 1)
        release_slot(p, call, term, total_chunks);
      // Past the end of a piece this adds up other bytes, to save a branch. Those sums are never stored.
      if (term.kind != Term::kNothing) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int at = min(start + i * kStep, packet.chunk_bytes - kVectorBytes);
          sums[i].add(*reinterpret_cast<const uint4*>(pipeline.data() + at));
        }
      }
      if (term.kind == Term::kRowAndWeights && has_weight)
        weight += reinterpret_cast<const float*>(pipeline.data() + packet.weights_at)[lane()];
      pipeline.pop();
    } while (!term.last);

    const unsigned entry = term.chunk_index / packet.chunks_per_row,
                   chunk_in_row = term.chunk_index % packet.chunks_per_row;
    byte* out = term.is_final() ? p.out.rows.row(entry) + packet.offset_in_row(chunk_in_row)
                                : p.links.out(term.link, p.links.slot_of(term.link_chunk_index));
    const Cache cache = term.is_final() ? Cache::stream() : Cache::keep();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = start + i * kStep;
      if (at < packet.bytes_of_row(chunk_in_row)) store_vector(out + at, sums[i].rounded(), cache);
    }
    if (has_weight && chunk_in_row == 0) {
      (term.is_final() ? p.out.weights.row<float>(entry) : reinterpret_cast<float*>(out + packet.weights_at))[lane()] =
          weight;
    }
    sum_queue.give(term.sum());
  }
}

}  // namespace detail

template <bool kTraced, class T, class Placement>
__global__ void __launch_bounds__(WarpRoles::kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineParams p) {
  const WarpRoles& roles = p.roles;
  __shared__ SignalQueue signals;
  signals.clear();
  const RouteSummary summary = *p.route.summary;
  const unsigned total_chunks = p.route.entries(summary) * p.packet.chunks_per_row;
  const int warp_in_groups = warp() - roles.producers - 1;  // Negative for the senders and the herald.
  const int warp_group = warp_in_groups / roles.warps_per_group(), member = warp_in_groups % roles.warps_per_group();
  const bool is_loader = warp_in_groups >= 0 && member == 0;
  Pipeline<Term> pipeline(p.stages, roles.producers + warp_group * roles.depth, roles.depth);
  SumQueue sum_queue(p.stages, warp_group, member == 1);
  if (is_loader) pipeline.init(roles.reducers), sum_queue.init(roles.reducers);

  const Call call = open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  if (call.ok) {
    if (kTraced) record_transfer(p, Placement::kExpanded ? Way::kBackExpanded : Way::kBack);
    if (warp() < roles.producers) {
      detail::produce_rows<Placement>(p, call, signals, summary.receive_entries);
    } else if (warp() == roles.producers) {
      signals.run_signal_warp(p, call, roles.producers);
    } else if (is_loader) {
      detail::load_terms<Placement>(p, call, pipeline, total_chunks);
    } else if (kAcrossNodes && member > roles.reducers) {
      send_sums(p, call, sum_queue);
    } else {
      detail::reduce_terms<T>(p, call, pipeline, total_chunks, member - 1, sum_queue);
    }
  }
  if (close_transfer(p, call, kTraced)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
