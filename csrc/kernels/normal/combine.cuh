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
// Across nodes the ring is that of the token's gateway, which forwards its node's sum to the owner. The template
// parameter SumSink hides that difference (sum_sink.cuh).
#pragma once

#include "device/claim.cuh"
#include "device/pipeline.cuh"
#include "device/sum.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/signal_warp.cuh"
#include "kernels/normal/term.cuh"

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
template <class T, class SumSink>
__device__ void reduce_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned total_chunks,
                             int reducer, typename SumSink::Queue sum_queue) {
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
      if (term.last && SumSink::is_from_ring(term) && reducer == p.roles.reducers - 1)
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
    byte* out = SumSink::is_final(term) ? p.out.rows.row(entry) + packet.offset_in_row(chunk_in_row)
                                        : p.links.out(term.link, p.links.slot_of(term.link_chunk_index));
    const Cache cache = SumSink::is_final(term) ? Cache::stream() : Cache::keep();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = start + i * kStep;
      if (at < packet.bytes_of_row(chunk_in_row)) store_vector(out + at, sums[i].rounded(), cache);
    }
    if (has_weight && chunk_in_row == 0) {
      (SumSink::is_final(term) ? p.out.weights.row<float>(entry)
                               : reinterpret_cast<float*>(out + packet.weights_at))[lane()] = weight;
    }
    sum_queue.enqueue(term.sum());
  }
}

}  // namespace detail

// Gives each warp its role (see WarpRoles). T is the element type, and Placement is Compact or Expanded. If the call
// fails, the last block to finish poisons the outputs.
template <bool kTraced, class T, class Placement, class SumSink>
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
  typename SumSink::Queue sum_queue(p.stages, warp_group, warp_in_group == 1);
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
      SumSink::template load_terms<Placement>(p, call, pipeline, total_chunks);
    } else if (SumSink::is_network_warp(roles, warp_in_group)) {
      SumSink::run_network_warp(p, call, sum_queue);
    } else {
      detail::reduce_terms<T, SumSink>(p, call, pipeline, total_chunks, warp_in_group - 1, sum_queue);
    }
  }
  if (close_transfer(p, call, kTraced)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
