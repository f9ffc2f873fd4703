// The normal-mode combine kernel. It sends the experts' output rows back along the route of the dispatch, and adds up
// the rows of each token on the rank that owns the token:
//
//   x --producer on each expert rank--> the owner's ring --loader--> shared memory --reducers--> combined_x
//
// A producer writes a chunk of a row into its part of a slot in the owner's ring, and the flag `filled` is then set on
// the owner. When all senders have filled their parts, a loader copies the parts to shared memory in rank order, and
// the reducers of its warp group add them up in fp32. As soon as the last part is in shared memory, the flag `vacated`
// tells the senders of the slot's next chunk that they may write. The ring is kept small, so that it stays in the L2
// cache. The owner's own rows skip the ring, and are loaded straight from x.
//
// Across nodes the ring is that of the token's gateway, which forwards its node's sum to the owner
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

// The main loop of a producer warp. It claims chunks of the tokens that the dispatch received from other ranks' rings,
// and writes this rank's rows for each into the ring that the token came from.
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
    // The previous chunk must be signalled before this warp waits, because its owner may be waiting for that signal.
    pending.flush();
    // Wait until the owner has freed the slot for this chunk. On the first pass through the ring every slot is free.
    const bool ok =
        chunk_index < p.ring.slots || wait(p.context, control.vacated[slot], owner, call.sequence_number(chunk_index));
    // The load is awaited even after a failure, because a block must not exit while a copy is in flight.
    if (rows.any()) stage.await_load();
    if (!ok) return false;

    // The number of expanded rows varies, so the owner is told which parts this rank fills. `filled` publishes that
    // too.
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

// Waits until all rows for one chunk of this rank's ring have arrived, and pushes them into the pipeline as the terms
// of one sum. Across nodes it also sets `sum` to where the result must go. Called by the loader warp. Returns false on
// failure.
template <class Placement>
[[nodiscard]] __device__ bool load_rows(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                        unsigned chunk_index, unsigned total_chunks, Sum& sum) {
  const Peers& peers = p.context.group.peers;
  const Packet& packet = p.packet;
  const unsigned slot = p.ring.slot_of(chunk_index), entry = chunk_index / packet.chunks_per_row,
                 chunk_in_row = chunk_index % packet.chunks_per_row;
  const unsigned next_chunk_index = chunk_index + p.ring.slots;
  const SendEntry send_entry = p.route.send_entries()[entry];
  const RankSet senders = send_entry.ranks;
  const RankSet next_senders = next_chunk_index < total_chunks
                                   ? p.route.send_entries()[next_chunk_index / packet.chunks_per_row].ranks
                                   : RankSet{};
  const int offset = packet.offset_in_row(chunk_in_row), row_bytes = packet.bytes_of_row(chunk_in_row);
  if constexpr (kAcrossNodes) {
    const EntrySource entry_source = p.route.entry_sources()[entry];
    sum = {uint8_t(entry_source.link), entry_source.token * packet.chunks_per_row + chunk_in_row};
  }

  // After the first pass the loader also waits for this rank's own word of `filled`, which release_slot sets when the
  // slot's previous chunk is done. That way chunks reuse a slot in order even when a chunk has no senders.
  const RankSet awaited = chunk_index < p.ring.slots ? senders.without(peers.rank) : senders.with(peers.rank);
  const LinkCredit credit(p, sum);
  typename Placement::Rows own_rows(p, send_entry.own_row, 0);
  if (!wait(p.context, peers.control().filled[slot], awaited, call.sequence_number(chunk_index)) ||
      !credit.await(p, call))
    return false;

  // On one node the biases are the first terms. Across nodes load_total adds them on the token's owner.
#pragma unroll 1
  for (int i = 0; !kAcrossNodes && i < p.biases; ++i) {
    pipeline.push({chunk_index, {}, Term::kRow, false}, [&](byte* to, Barrier& landed) {
      copy_in(to, p.bias[i].row(entry) + offset, row_bytes, Cache::stream(), landed);
    });
  }

  // With expanded rows, lane r reads the set of parts that local rank r has filled, and ranks that filled none are
  // dropped. With compact rows every sender has exactly one row.
  RankSet parts{}, senders_left = senders;
  if constexpr (Placement::kExpanded) {
    if (senders.has(lane())) parts = lane() == peers.rank ? own_rows.parts() : peers.control().parts[slot][lane()];
    senders_left = {lanes_where(parts.any())};
  }

  // A chunk without rows still needs a last term, so that the reducers store its sum and release its slot.
  if (!senders_left.any()) pipeline.push({chunk_index, next_senders, Term::kNothing, true, sum.link, sum.chunk_index});
  while (senders_left.any()) {
    const int sender = pop(senders_left);
    const bool is_own = sender == peers.rank;
    RankSet parts_left = Placement::kExpanded ? from_lane(sender, parts) : RankSet{};
    Term::Kind kind = Term::kRowAndWeights;  // A rank's weights are added once, however many rows it sends.
    do {
      const int part = Placement::kExpanded ? pop(parts_left) : Compact::Rows::part_of(sender, peers.rank);
      const byte* from = is_own ? p.in.rows.row(own_rows.row()) + offset : p.ring.part(slot, part);
      pipeline.push(
          {chunk_index, next_senders, kind, !senders_left.any() && !parts_left.any(), sum.link, sum.chunk_index},
          [&](byte* to, Barrier& landed) {
            if (is_own && packet.has_trailer(chunk_in_row))
              copy_words_in(to + packet.weights_at, p.in.weights, send_entry.own_row, landed);
            copy_in(to, from, is_own ? row_bytes : packet.bytes_on_wire(chunk_in_row),
                    is_own ? Cache::stream() : Cache::keep(), landed);
          });
      if (is_own) own_rows.advance();
      kind = Term::kRow;
    } while (parts_left.any());
  }
  return true;
}

// The main loop of a loader warp. It claims chunks of this rank's ring and feeds their terms to the reducers of its
// warp group. Across nodes, each chunk of one of this rank's own tokens is followed by the total of an earlier one (see
// total_lag).
template <class Placement>
__device__ void load_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned total_chunks) {
  const Group& group = p.context.group;
  const unsigned own_chunks = p.route.tokens * p.packet.chunks_per_row,
                 lag = kAcrossNodes ? min(total_lag(p), own_chunks) : 0;

  // The last `lag` totals have no later chunk to follow, so `lag` extra indices are claimed for them.
  for_each_claim(&group.control().progress.consumer_claims, total_chunks + lag, [&](unsigned chunk_index) {
    Sum sum{};
    if (kAcrossNodes && chunk_index >= total_chunks) {
      sum = {group.topology.own_link, own_chunks + (chunk_index - total_chunks)};
    } else if (!load_rows<Placement>(p, call, pipeline, chunk_index, total_chunks, sum)) {
      return false;
    }
    const bool total_is_due = kAcrossNodes && sum.link == group.topology.own_link && sum.chunk_index >= lag;
    return !total_is_due || load_total(p, call, pipeline, sum.chunk_index - lag);
  });
  pipeline.push({0, {}, Term::kStop, true});
}

// Passes the slot of the chunk `done` on to the next chunk that uses it. It sets `vacated` on the senders of that
// chunk, and this rank's own word of `filled` for the loader that claims it. Called by one reducer warp. No fence is
// needed, because the slot's contents are already in shared memory.
__device__ inline void release_slot(const CombineParams& p, const Call& call, const Term& done, unsigned total_chunks) {
  const Peers& peers = p.context.group.peers;
  const unsigned slot = p.ring.slot_of(done.chunk_index), next = done.chunk_index + p.ring.slots;
  if (next >= total_chunks) return;
  signal(peers, peers.control().vacated[slot], done.next_senders.without(peers.rank), call.sequence_number(next));
  signal(peers, peers.control().filled[slot], RankSet::only(peers.rank), call.sequence_number(next));
}

// The main loop of a reducer warp. Each reducer of a warp group adds up a fixed byte range of every term, and stores
// that range of the sum: to the output, or across nodes to a link if the sum covers only this node. Reducer 0 also adds
// up the top-k weights.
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
      // When the last term has landed, all terms of the chunk have been read from the ring, so its slot can be reused.
      if (term.last && term.is_from_ring() && reducer == p.roles.reducers - 1)
        release_slot(p, call, term, total_chunks);
      // To save a branch, lanes past the end of the chunk add up unrelated bytes. Their sums are never stored.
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
    sum_queue.enqueue(term.sum());
  }
}

}  // namespace detail

// Gives each warp its role (see WarpRoles). T is the element type, and Placement is Compact or Expanded. If the call
// fails, the last block to finish poisons the outputs.
template <bool kTraced, class T, class Placement>
__global__ void __launch_bounds__(WarpRoles::kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineParams p) {
  const WarpRoles& roles = p.roles;
  __shared__ SignalQueue signals;
  signals.clear();
  const RouteSummary summary = *p.route.summary;
  const unsigned total_chunks = p.route.entries(summary) * p.packet.chunks_per_row;
  const int warp_offset = warp() - roles.producers - 1;  // From the first warp group; negative for the other roles.
  const int warp_group = warp_offset / roles.warps_per_group(), warp_in_group = warp_offset % roles.warps_per_group();
  const bool is_loader = warp_offset >= 0 && warp_in_group == 0;
  Pipeline<Term> pipeline(p.stages, roles.producers + warp_group * roles.depth, roles.depth);
  SumQueue sum_queue(p.stages, warp_group, warp_in_group == 1);
  if (is_loader) pipeline.init(roles.reducers), sum_queue.init(roles.reducers);

  // The block-wide barrier in open_call also publishes the shared memory that was initialized above.
  const Call call = open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  if (call.ok) {
    if (kTraced) record_transfer(p, Placement::kExpanded ? TransferKind::kCombineExpanded : TransferKind::kCombine);
    if (warp() < roles.producers) {
      detail::produce_rows<Placement>(p, call, signals, summary.receive_entries);
    } else if (warp() == roles.producers) {
      signals.run_signal_warp(p, call, roles.producers);
    } else if (is_loader) {
      detail::load_terms<Placement>(p, call, pipeline, total_chunks);
    } else if (kAcrossNodes && warp_in_group > roles.reducers) {
      send_sums(p, call, sum_queue);
    } else {
      detail::reduce_terms<T>(p, call, pipeline, total_chunks, warp_in_group - 1, sum_queue);
    }
  }
  if (close_transfer(p, call, kTraced)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
