// The work that a loader warp of combine_kernel does for each chunk of this rank's ring.
#pragma once

#include "kernels/normal/handshake.cuh"
#include "kernels/normal/rank_sum.cuh"

namespace deep_ep {

// Pushes one chunk of the token's row in each of the first `count` biases. They are the first terms of its sum.
template <class AnyPipeline>
__device__ void push_biases(const CombineParams& p, AnyPipeline& pipeline, int count, int token, int chunk_in_row) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    pipeline.push({0, {}, Term::kRow, false}, [&](byte* to, Barrier& landed) {
      copy_in(to, p.bias[i].row(token) + p.packet.offset_in_row(chunk_in_row), p.packet.bytes_of_row(chunk_in_row),
              Cache::stream(), landed);
    });
  }
}

// Waits until all rows for one chunk of this rank's ring have arrived, and pushes them into the pipeline as the terms
// of one sum. It also sets `sum` to where the result must go. Called by the loader warp. Returns false on failure.
template <class Placement, class SumSink>
[[nodiscard]] __device__ bool load_rows(const CombineParams& p, const Call& call, TermPipeline<Placement>& pipeline,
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
  Term::Kind own_kind = Term::kRowAndWeights;
  if constexpr (Placement::kSummed) {
    own_kind = !own_rows.any()            ? Term::kNothing
               : own_rows.needs_adding(p) ? Term::in_stage(pipeline.layout().end)
                                          : own_kind;
    if (own_kind >= Term::kInStage)
      push_rank_sum(p, pipeline, own_rows, send_entry.own_row, chunk_in_row, pipeline.layout().end);
  }
  // Except with the Expanded placement, a rank sends one row. Lane r computes the address of local rank r's.
  const byte* own_row = own_rows.first(p) + offset;
  const byte* row_of_lane =
      lane() == peers.rank ? own_row : p.ring.part(slot, Compact::Rows::part_of(lane(), peers.rank));
  if (!wait(p.context, peers.control().filled[slot], awaited, call.sequence_number(chunk_index)) ||
      !credit.await(p, call))
    return false;
  follow_flags();
  pipeline.begin_writing();

  push_biases(p, pipeline, SumSink::biases(p), entry, chunk_in_row);

  // With expanded rows, lane r reads the set of parts that local rank r has filled, and ranks that filled none are
  // dropped. Otherwise every sender has exactly one row.
  RankSet parts{}, senders_left = senders;
  if constexpr (Placement::kExpanded) {
    if (senders.has(lane())) parts = lane() == peers.rank ? own_rows.parts() : peers.control().parts[slot][lane()];
    senders_left = {lanes_where(parts.any())};
  }

  // A chunk without rows still needs a last term, so that the reducers store its sum and release its slot.
  if (!senders_left.any()) pipeline.push(Term::of(chunk_index, next_senders, Term::kNothing, true, sum));
  while (senders_left.any()) {
    const int sender = pop(senders_left);
    const bool is_own = sender == peers.rank;
    RankSet parts_left = Placement::kExpanded ? from_lane(sender, parts) : RankSet{};
    // A rank's weights are added once, however many rows it sends.
    Term::Kind kind = is_own ? own_kind : Term::kRowAndWeights;
    do {
      const byte* from = !Placement::kExpanded ? from_lane(sender, row_of_lane)
                         : is_own              ? own_rows.first(p) + offset
                                               : p.ring.part(slot, lowest_bit(parts_left.bits));
      pop(parts_left);
      pipeline.push(Term::of(chunk_index, next_senders, kind, !senders_left.any() && !parts_left.any(), sum),
                    [&](byte* to, Barrier& landed) {
                      if (is_own && packet.has_trailer(chunk_in_row))
                        copy_words_in(to + packet.weights_at, p.in.weights, send_entry.own_row, landed);
                      if (Placement::kSummed && kind != Term::kRowAndWeights) return arrive_without_copy(landed);
                      copy_in(to, from, is_own ? row_bytes : packet.bytes_on_wire(chunk_in_row),
                              is_own ? Cache::stream() : Cache::keep(), landed);
                    });
      if constexpr (Placement::kExpanded) {
        if (is_own) own_rows.advance();
      }
      kind = Term::kRow;
    } while (parts_left.any());
  }
  pipeline.end_writing();
  return true;
}

}  // namespace deep_ep
