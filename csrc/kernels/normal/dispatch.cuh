// The normal-mode dispatch kernel. It runs after route_kernel has made the route, or on the route of an earlier
// dispatch, and moves each token to the ranks that have its experts:
//
//   x --producer on the source--> the source's ring --consumer on each destination--> recv_x
//
// A producer writes each chunk of a token into its rank's own ring once, however many ranks need it, and the flag
// `filled` is then set on those ranks. On each of them a consumer copies the chunk through shared memory into the
// output, and sets the flag `vacated` on the source. Every block has separate producer and consumer warps, because a
// warp that did both could wait for a slot that only its own work as a consumer would free.
//
// Across nodes a producer reads its tokens from its rank's links instead of x. The template parameter RowSource hides
// that difference (row_source.cuh).
#pragma once

#include "device/claim.cuh"
#include "device/stage.cuh"
#include "kernels/normal/handshake.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/signal_warp.cuh"

namespace deep_ep {

namespace detail {

// The main loop of a producer warp. It claims chunks of this rank's entries, and writes each to the ring if another
// rank needs it. If this rank needs the chunk too, the producer writes it straight to the outputs.
template <class Placement, class RowSource>
__device__ void produce_tokens(const DispatchParams& p, const Call& call, SignalQueue& signals, unsigned entries) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  const unsigned total_chunks = entries * chunks_per_row, used_slots = min(unsigned{p.ring.slots}, total_chunks);
  Stage stage(p.stages, warp());
  PendingSignal pending(signals);

  // The loop makes one extra pass through the ring, which only waits for the last readers of each slot. So no peer is
  // still reading this rank's ring when the kernel ends.
  uint32_t* claims = &p.context.group.own->progress.producer_claims;
  for_each_claim(claims, total_chunks + used_slots, warp(), [&](unsigned chunk_index) {
    const unsigned entry = chunk_index / chunks_per_row, chunk_in_row = chunk_index % chunks_per_row,
                   slot = chunk_index < used_slots ? chunk_index : p.ring.slot_of(chunk_index - used_slots);
    const SendEntry send_entry = chunk_index < total_chunks ? p.route.send_entries()[entry] : SendEntry{};
    const RowSource chunk(p, entry, chunk_in_row, chunk_index < total_chunks);
    const RankSet ranks = send_entry.ranks, readers = ranks.without(peers.rank);
    // The slot is free when the readers of its previous chunk have acknowledged that chunk. The source also
    // acknowledges its own chunk, so that chunks reuse a slot in order even when no peer reads them.
    const RankSet previous_readers =
        chunk_index < used_slots
            ? RankSet{}
            : p.route.send_entries()[(chunk_index - used_slots) / chunks_per_row].ranks.with(peers.rank);

    // The previous chunk must be signalled before either wait below, because a peer may be waiting for that signal.
    if (chunk_index < total_chunks && !chunk.has_arrived(p, call)) {
      pending.flush();
      if (!chunk.await(p, call)) return false;
    }
    if (ranks.any()) chunk.load(p, stage, entry, chunk_in_row);
    pending.flush();
    const bool ok =
        wait(p.context, control.vacated[slot], previous_readers, call.sequence_number(chunk_index - used_slots));
    // The load is awaited even after a failure, because a block must not exit while a copy is in flight.
    if (ranks.any()) stage.await_load();
    if (!ok) return false;
    if (chunk_index < total_chunks)
      signal(peers, control.vacated[slot], RankSet::only(peers.rank), call.sequence_number(chunk_index));

    if (readers.any()) stage.store_packet(p.packet, p.ring.part(slot), chunk_in_row);
    if (ranks.has(peers.rank))
      Placement::deliver(p, stage, {send_entry.own_row, chunk.source(p), int(entry)}, chunk_in_row);
    pending.add(chunk_index, readers);
    if (chunk_index < total_chunks) chunk.release(p, call);
    return true;
  });
}

// The main loop of a consumer warp. It claims chunks that this rank receives from other ranks' rings, waits until the
// ring's owner has filled the slot, and copies the chunk to the outputs.
template <class Placement>
__device__ void consume_tokens(const DispatchParams& p, const Call& call, unsigned receive_entries, int consumer) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  Stage stage(p.stages, warp());

  uint32_t* claims = &p.context.group.own->progress.consumer_claims;
  for_each_claim(claims, receive_entries * chunks_per_row, consumer, [&](unsigned index) {
    const ReceiveEntry receive_entry = p.route.receive_entries[index / chunks_per_row];
    const unsigned chunk_in_row = index % chunks_per_row,
                   chunk_index = receive_entry.entry * chunks_per_row + chunk_in_row,
                   slot = p.ring.slot_of(chunk_index);
    const RankSet source = RankSet::only(receive_entry.local_rank);
    if (!wait(p.context, control.filled[slot], source, call.sequence_number(chunk_index))) return false;
    stage.load_packet(p.packet, peers.at(receive_entry.local_rank, p.ring.part(slot)), chunk_in_row, Cache::keep());
    stage.await_load();
    // The chunk is in shared memory, so the slot can be released before the outputs are written, and without a fence.
    signal(peers, control.vacated[slot], source, call.sequence_number(chunk_index));
    Placement::deliver(p, stage, {receive_entry.row, receive_entry.source, receive_entry.entry}, chunk_in_row);
    return true;
  });
}

// Returns how many of a block's stages go to producers, in proportion to the work. Both roles get at least one.
// Producing a token costs more than consuming one: it is read from DRAM, and the producer must wait for its store to
// complete.
template <class RowSource>
__device__ int count_producers(const DispatchParams& p, int entries, int receive_entries) {
  constexpr float kProducerCost = RowSource::kProducerCost;
  const float fraction = kProducerCost * entries / fmaxf(kProducerCost * entries + receive_entries, 1);
  return max(1, min(__float2int_rn(fraction * p.stages.count), p.stages.count - 1));
}

// After a failure, fills the outputs with all-ones bytes (NaN or -1). If the call was to write source metadata, it
// poisons that too and zeroes the counts. Called by the whole block.
__device__ inline void poison_outputs(const DispatchParams& p, const Matrix& metadata) {
  poison(p.out, p.out_rows);
  if (!metadata.present()) return;
  fill_with_ones(metadata, 0, p.route.output_rows);
  for (int i = threadIdx.x; i < p.experts.per_rank; i += blockDim.x) p.groups.counts[i] = p.groups.prefix[i] = 0;
  for (int i = threadIdx.x; i < p.context.group.size(); i += blockDim.x) p.groups.source_prefix[i] = 0;
}

}  // namespace detail

// Gives each warp its role (see DispatchParams). Placement is Compact, Expanded or Mapped. If the call fails, the last
// block to finish poisons the outputs.
template <bool kTraced, class Placement, class RowSource>
__global__ void __launch_bounds__(DispatchParams::kMaxWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchParams p) {
  __shared__ SignalQueue signals;
  signals.clear();
  const RouteSummary summary = *p.route.summary;
  const Call call = !kTraced && p.follows_route && !summary.dispatch_shakes_hands
                        ? continue_call(p.context, summary)
                        : open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  const auto metadata = [&] {
    return as_matrix(p.source_metadata.metadata, SourceMetadata::kLeadingColumns + p.source_metadata.topk);
  };
  if (call.ok) {
    if (kTraced) record_transfer(p, TransferKind::kDispatch);
    // The outputs may have room for more rows than arrive. The unused rows get -1 as their expert ids and metadata.
    if (blockIdx.x == 0 && summary.rows < p.route.output_rows) {
      fill_with_ones(p.out.indices, summary.rows, p.route.output_rows);
      fill_with_ones(metadata(), summary.rows, p.route.output_rows);
    }
    if (Placement::kExpanded && p.zeroes_padding) Expanded::zero_padding(p);
    const int entries = p.route.entries(summary),
              producers = detail::count_producers<RowSource>(p, entries, summary.receive_entries);
    if (warp() < producers) {
      detail::produce_tokens<Placement, RowSource>(p, call, signals, entries);
    } else if (warp() < p.stages.count) {
      detail::consume_tokens<Placement>(p, call, summary.receive_entries, warp() - producers);
    } else if (RowSource::is_network_warp(p)) {
      RowSource::run_network_warp(p, call);
    } else {
      signals.run_signal_warp(p, call, producers);
    }
    await_writes();  // The asynchronous stores must complete before the block counts itself as finished.
  }
  if (close_transfer(p, call, kTraced)) detail::poison_outputs(p, metadata());
}

}  // namespace deep_ep
