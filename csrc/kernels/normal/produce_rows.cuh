// The work of the producer warps of combine_kernel, which send this rank's rows back to the tokens' rings.
#pragma once

#include "device/claim.cuh"
#include "kernels/normal/rank_sum.cuh"
#include "kernels/normal/signal_warp.cuh"

namespace deep_ep::detail {

// A producer's item of work: one chunk of a token that the dispatch received from another rank's ring.
struct ReturnedChunk {
  int token_row;  // The token's compact row.
  int owner;      // The local rank that has the ring.
  unsigned chunk_in_row, chunk_index;

  __device__ ReturnedChunk(const CombineParams& p, unsigned claimed) {
    const ReceiveEntry receive_entry = p.route.receive_entries[claimed / p.packet.chunks_per_row];
    token_row = receive_entry.row, owner = receive_entry.local_rank, chunk_in_row = claimed % p.packet.chunks_per_row;
    chunk_index = receive_entry.entry * p.packet.chunks_per_row + chunk_in_row;
  }

  __device__ unsigned slot(const CombineParams& p) const { return p.ring.slot_of(chunk_index); }

  // Waits until the owner has freed the slot. On the first pass through the ring every slot is free. Returns false on
  // failure.
  [[nodiscard]] __device__ bool await_slot(const CombineParams& p, const Call& call) const {
    const Flags& vacated = p.context.group.control().vacated[slot(p)];
    return chunk_index < p.ring.slots ||
           wait(p.context, vacated, RankSet::only(owner), call.sequence_number(chunk_index));
  }

  // The part of the slot that this rank fills if it sends one row.
  __device__ int own_part(const CombineParams& p) const {
    return Compact::Rows::part_of(p.context.group.peers.rank, owner);
  }

  __device__ void store(const CombineParams& p, const Stage& stage, int part) const {
    stage.store_packet(p.packet, p.context.group.peers.at(owner, p.ring.part(slot(p), part)), chunk_in_row);
  }
};

// The main loop of a producer warp. It claims chunks, and writes this rank's rows for each into the ring that the token
// came from.
template <class Placement>
__device__ void produce_rows(const CombineParams& p, const Call& call, SignalQueue& signals, unsigned chunks) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  Stage stage(p.stages, warp());
  PendingSignal pending(signals);

  for_each_claim(&p.context.group.own->progress.producer_claims, chunks, warp(), [&](unsigned claimed) {
    const ReturnedChunk chunk(p, claimed);
    typename Placement::Rows rows(p, chunk.token_row, chunk.own_part(p));
    const auto load = [&] {
      stage.load_row_and_weights(p.packet, rows.first(p), p.in.weights, chunk.token_row, chunk.chunk_in_row);
    };

    if (rows.any()) load();
    // The previous chunk must be signalled before this warp waits, because its owner may be waiting for that signal.
    pending.flush();
    const bool ok = chunk.await_slot(p, call);
    // The load is awaited even after a failure, because a block must not exit while a copy is in flight.
    if (rows.any()) stage.await_load();
    if (!ok) return false;

    // The number of expanded rows varies, so the owner is told which parts this rank fills. `filled` publishes this.
    if constexpr (Placement::kExpanded) {
      if (lane() == 0) *peers.at(chunk.owner, &control.parts[chunk.slot(p)][peers.rank]) = rows.parts();
    }
    while (rows.any()) {
      chunk.store(p, stage, rows.part());
      if (!rows.advance()) break;
      load();
      stage.await_load();
    }
    pending.add(chunk.chunk_index, RankSet::only(chunk.owner));
    return true;
  });
}

// The same for the Summed placement. The sum is made before the wait for the slot, so that a slot is filled as soon as
// it is free.
__device__ inline void produce_sums(const CombineParams& p, const Call& call, SignalQueue& signals,
                                    TermPipeline<Summed>& pipeline, unsigned chunks) {
  SummingStage stage(p, warp());
  PendingSignal pending(signals);

  for_each_claim(&p.context.group.own->progress.producer_claims, chunks, warp(), [&](unsigned claimed) {
    const ReturnedChunk chunk(p, claimed);
    const Summed::Rows rows(p, chunk.token_row, 0);
    stage.start_sum(p, rows, chunk.token_row, chunk.chunk_in_row);
    pending.flush();
    stage.finish_sum(p, pipeline, rows, chunk.token_row, chunk.chunk_in_row);
    if (!chunk.await_slot(p, call)) return false;
    chunk.store(p, stage, chunk.own_part(p));
    pending.add(chunk.chunk_index, RankSet::only(chunk.owner));
    return true;
  });
}

}  // namespace deep_ep::detail
