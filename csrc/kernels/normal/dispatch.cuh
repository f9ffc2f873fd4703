// Dispatch: stage once, pull into place.
//
//   x --stager--> the source's ring --puller on each destination--> recv_x
//
// A source copies each token into its own ring once, however many ranks want it, and sets `filled` on those ranks. Each
// of them pulls the row straight into its output and sets `vacated` on the source. Stagers and pullers are separate
// warps in every block, since a warp that did both could wait for a slot that only its own pulling would free.
//
// Across nodes a stager's tokens come from its rank's links and not from x (dispatch_across_nodes.cuh). The rest is the
// same.
#pragma once

#include "device/claim.cuh"
#include "device/stage.cuh"
#include "kernels/normal/dispatch_across_nodes.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/signal_warp.cuh"

namespace deep_ep {

namespace detail {

template <class Placement>
__device__ void produce_tokens(const DispatchParams& p, const Call& call, SignalQueue& signals, unsigned entries) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  const unsigned total_chunks = entries * chunks_per_row, lap = min(unsigned{p.ring.slots}, total_chunks);
  Stage stage(p.stages, warp());
  PendingSignal pending(signals);

  // One lap more than there are units: it only waits, so that nobody still reads our ring when the kernel ends.
  for_each_claim(&control.progress.producer_claims, total_chunks + lap, [&](unsigned chunk_index) {
    const unsigned entry = chunk_index / chunks_per_row, chunk_in_row = chunk_index % chunks_per_row,
                   slot = chunk_index < lap ? chunk_index : p.ring.slot_of(chunk_index - lap);
    const SendEntry send_entry = chunk_index < total_chunks ? p.route.send_entries()[entry] : SendEntry{};
    const LinkReader link(
        p, kAcrossNodes && chunk_index < total_chunks ? p.route.entry_sources()[entry] : EntrySource{}, chunk_in_row);
    const RankSet ranks = send_entry.ranks, readers = ranks.without(peers.rank);
    // We count as a reader of every unit of ours. That keeps a slot's units in order even if one has no other reader.
    const RankSet last_readers =
        chunk_index < lap ? RankSet{}
                          : p.route.send_entries()[(chunk_index - lap) / chunks_per_row].ranks.with(peers.rank);

    if (kAcrossNodes && chunk_index < total_chunks && !link.has_arrived(call)) {
      pending.flush();
      if (!link.await(call)) return false;
    }
    if (ranks.any()) {
      kAcrossNodes ? stage.load_packet(p.packet, link.packet(), chunk_in_row, Cache::stream())
                   : stage.load_row(p.packet, p.in, entry, entry, chunk_in_row);
    }
    pending.flush();
    const bool ok = wait(p.context, control.vacated[slot], last_readers, call.sequence_number(chunk_index - lap));
    if (ranks.any()) stage.await_load();
    if (!ok) return false;
    if (chunk_index < total_chunks)
      signal(peers, control.vacated[slot], RankSet::only(peers.rank), call.sequence_number(chunk_index));

    if (readers.any()) stage.store_packet(p.packet, p.ring.part(slot), chunk_in_row);
    if (ranks.has(peers.rank))
      Placement::deliver(p, stage, {send_entry.own_row, link.source(), int(entry)}, chunk_in_row);
    pending.add(chunk_index, readers);
    if (kAcrossNodes && chunk_index < total_chunks) link.release(call);
    return true;
  });
}

template <class Placement>
__device__ void consume_tokens(const DispatchParams& p, const Call& call, unsigned receive_entries) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& chunks_per_row = p.packet.chunks_per_row;
  Stage stage(p.stages, warp());

  for_each_claim(&control.progress.consumer_claims, receive_entries * chunks_per_row, [&](unsigned index) {
    const ReceiveEntry receive_entry = p.route.receive_entries[index / chunks_per_row];
    const unsigned chunk_in_row = index % chunks_per_row,
                   chunk_index = receive_entry.entry * chunks_per_row + chunk_in_row,
                   slot = p.ring.slot_of(chunk_index);
    const RankSet source = RankSet::only(receive_entry.local_rank);
    if (!wait(p.context, control.filled[slot], source, call.sequence_number(chunk_index))) return false;
    stage.load_packet(p.packet, peers.at(receive_entry.local_rank, p.ring.part(slot)), chunk_in_row, Cache::keep());
    stage.await_load();
    signal(peers, control.vacated[slot], source, call.sequence_number(chunk_index));
    Placement::deliver(p, stage, {receive_entry.row, receive_entry.source, receive_entry.entry}, chunk_in_row);
    return true;
  });
}

// Splits a block's stages in proportion to the work. Staging a token takes longer than pulling one: it comes from DRAM,
// and has to be seen complete.
__device__ inline int count_producers(const DispatchParams& p, int entries, int receive_entries) {
  constexpr float kProducerCost = 1.5f;
  const float fraction = kProducerCost * entries / fmaxf(kProducerCost * entries + receive_entries, 1);
  return max(1, min(__float2int_rn(fraction * p.stages.count), p.stages.count - 1));
}

// By the block.
__device__ inline void poison_outputs(const DispatchParams& p, const Matrix& metadata) {
  poison(p.out, p.out_rows);
  if (!metadata.present()) return;
  fill_with_ones(metadata, 0, p.route.capacity);
  for (int i = threadIdx.x; i < p.experts.per_rank; i += blockDim.x) p.groups.counts[i] = p.groups.prefix[i] = 0;
  for (int i = threadIdx.x; i < p.context.group.size(); i += blockDim.x) p.groups.source_prefix[i] = 0;
}

}  // namespace detail

template <bool kTraced, class Placement>
__global__ void __launch_bounds__(DispatchParams::kMaxWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchParams p) {
  __shared__ SignalQueue signals;
  signals.clear();
  const RouteSummary summary = *p.route.summary;
  const Call call = open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  const auto metadata = [&] {
    return as_matrix(p.source_metadata.metadata, SourceMetadata::kLeadingColumns + p.source_metadata.topk);
  };
  if (call.ok) {
    if (kTraced) record_transfer(p, Way::kOut);
    if (blockIdx.x == 0 && summary.rows < p.route.capacity) {
      fill_with_ones(p.out.indices, summary.rows, p.route.capacity);
      fill_with_ones(metadata(), summary.rows, p.route.capacity);
    }
    if (Placement::kExpanded && p.zeroes_padding) Expanded::zero_padding(p);
    const int entries = p.route.entries(summary),
              producers = detail::count_producers(p, entries, summary.receive_entries);
    if (warp() < producers) {
      detail::produce_tokens<Placement>(p, call, signals, entries);
    } else if (warp() < p.stages.count) {
      detail::consume_tokens<Placement>(p, call, summary.receive_entries);
    } else if (kAcrossNodes && warp() > p.stages.count) {
      send_tokens_to_gateways(p, call);
    } else {
      signals.run_signal_warp(p, call, producers);
    }
    await_writes();
  }
  if (close_transfer(p, call, kTraced)) detail::poison_outputs(p, metadata());
}

}  // namespace deep_ep
