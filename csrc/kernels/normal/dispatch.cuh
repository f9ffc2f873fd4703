// Dispatch: stage once, pull into place.
//
//   x --stager--> the source's ring --puller on each destination--> recv_x
//
// A source copies each token into its own ring once, however many ranks want it, and sets `filled` on those ranks. Each
// of them pulls the row straight into its output and sets `vacated` on the source. Stagers and pullers are separate
// warps in every block, since a warp that did both could wait for a slot that only its own pulling would free.
//
// Across nodes a stager's tokens come from its rank's links and not from x (export.cuh). The rest is the same.
#pragma once

#include "device/claim.cuh"
#include "device/stage.cuh"
#include "kernels/normal/export.cuh"
#include "kernels/normal/herald.cuh"
#include "kernels/normal/placement.cuh"

namespace deep_ep {

namespace detail {

template <class Placement>
__device__ void stage_tokens(const DispatchParams& p, const Call& call, Noticeboard& board, unsigned entries) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& pieces = p.packet.pieces;
  const unsigned units = entries * pieces, lap = min(unsigned{p.ring.slots}, units);
  Stage stage(p.stages, warp());
  Outbox outbox(board);

  // One lap more than there are units: it only waits, so that nobody still reads our ring when the kernel ends.
  for_each_claim(&control.progress.producer_claims, units + lap, [&](unsigned unit) {
    const unsigned entry = unit / pieces, piece = unit % pieces, slot = unit < lap ? unit : p.ring.slot_of(unit - lap);
    const Departure departure = unit < units ? p.route.departures()[entry] : Departure{};
    const Import import(p, kAcrossNodes && unit < units ? p.route.origins()[entry] : Origin{}, piece);
    const RankSet ranks = departure.ranks, readers = ranks.without(peers.rank);
    // We count as a reader of every unit of ours. That keeps a slot's units in order even if one has no other reader.
    const RankSet last_readers =
        unit < lap ? RankSet{} : p.route.departures()[(unit - lap) / pieces].ranks.with(peers.rank);

    if (kAcrossNodes && unit < units && !import.has_come(call)) {
      outbox.flush();
      if (!import.await(call)) return false;
    }
    if (ranks.any()) {
      kAcrossNodes ? stage.load_packet(p.packet, import.packet(), piece, Cache::stream())
                   : stage.load_row(p.packet, p.in, entry, entry, piece);
    }
    outbox.flush();
    const bool ok = wait(p.context, control.vacated[slot], last_readers, call.stamp(unit - lap));
    if (ranks.any()) stage.await_load();
    if (!ok) return false;
    if (unit < units) signal(peers, control.vacated[slot], RankSet::only(peers.rank), call.stamp(unit));

    if (readers.any()) stage.store_packet(p.packet, p.ring.part(slot), piece);
    if (ranks.has(peers.rank)) Placement::deliver(p, stage, {departure.own_row, import.source(), int(entry)}, piece);
    outbox.add(unit, readers);
    if (kAcrossNodes && unit < units) import.release(call);
    return true;
  });
}

template <class Placement>
__device__ void pull_rows(const DispatchParams& p, const Call& call, unsigned arrivals) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& pieces = p.packet.pieces;
  Stage stage(p.stages, warp());

  for_each_claim(&control.progress.consumer_claims, arrivals * pieces, [&](unsigned index) {
    const Arrival arrival = p.route.arrivals[index / pieces];
    const unsigned piece = index % pieces, unit = arrival.entry * pieces + piece, slot = p.ring.slot_of(unit);
    const RankSet source = RankSet::only(arrival.seat);
    if (!wait(p.context, control.filled[slot], source, call.stamp(unit))) return false;
    stage.load_packet(p.packet, peers.at(arrival.seat, p.ring.part(slot)), piece, Cache::keep());
    stage.await_load();
    signal(peers, control.vacated[slot], source, call.stamp(unit));
    Placement::deliver(p, stage, {arrival.row, arrival.source, arrival.entry}, piece);
    return true;
  });
}

// Splits a block's stages in proportion to the work. Staging a token takes longer than pulling one: it comes from DRAM,
// and has to be seen complete.
__device__ inline int count_stagers(const DispatchParams& p, int entries, int arrivals) {
  constexpr float kStagingCost = 1.5f;
  const float share = kStagingCost * entries / fmaxf(kStagingCost * entries + arrivals, 1);
  return max(1, min(__float2int_rn(share * p.stages.count), p.stages.count - 1));
}

// By the block.
__device__ inline void spoil_outputs(const DispatchParams& p, const Matrix& metadata) {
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
  __shared__ Noticeboard board;
  board.clear();
  const RouteSummary summary = *p.route.summary;
  const Call call = open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  const auto metadata = [&] {
    return as_matrix(p.provenance.metadata, Provenance::kLeadingColumns + p.provenance.topk);
  };
  if (call.ok) {
    if (kTraced) record_transfer(p, Way::kOut);
    if (blockIdx.x == 0 && summary.rows < p.route.capacity) {
      fill_with_ones(p.out.indices, summary.rows, p.route.capacity);
      fill_with_ones(metadata(), summary.rows, p.route.capacity);
    }
    if (Placement::kExpanded && p.zeroes_padding) Expanded::zero_padding(p);
    const int entries = p.route.entries(summary), stagers = detail::count_stagers(p, entries, summary.arrivals);
    if (warp() < stagers) {
      detail::stage_tokens<Placement>(p, call, board, entries);
    } else if (warp() < p.stages.count) {
      detail::pull_rows<Placement>(p, call, summary.arrivals);
    } else if (kAcrossNodes && warp() > p.stages.count) {
      export_tokens(p, call);
    } else {
      board.announce(p, call, stagers);
    }
    await_writes();
  }
  if (close_transfer(p, call, kTraced)) detail::spoil_outputs(p, metadata());
}

}  // namespace deep_ep
