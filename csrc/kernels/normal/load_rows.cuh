// The work that a loader warp of combine_kernel does for each chunk of this rank's ring.
#pragma once

#include "device/pipeline.cuh"
#include "kernels/normal/handshake.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/term.cuh"

namespace deep_ep {

// Waits until all rows for one chunk of this rank's ring have arrived, and pushes them into the pipeline as the terms
// of one sum. It also sets `sum` to where the result must go. Called by the loader warp. Returns false on failure.
template <class Placement, class SumSink>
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
  SumSink::address(p, entry, chunk_in_row, sum);

  // After the first pass the loader also waits for this rank's own word of `filled`, which release_slot sets when the
  // slot's previous chunk is done. That way chunks reuse a slot in order even when a chunk has no senders.
  const RankSet awaited = chunk_index < p.ring.slots ? senders.without(peers.rank) : senders.with(peers.rank);
  const typename SumSink::Credit credit(p, sum);
  typename Placement::Rows own_rows(p, send_entry.own_row, 0);
  if (!wait(p.context, peers.control().filled[slot], awaited, call.sequence_number(chunk_index)) ||
      !credit.await(p, call))
    return false;

  // The biases are the first terms of a sum.
#pragma unroll 1
  for (int i = 0; i < SumSink::biases(p); ++i) {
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

}  // namespace deep_ep
