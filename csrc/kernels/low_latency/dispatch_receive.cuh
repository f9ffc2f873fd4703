// Low-latency dispatch, the receive: fans each message out to the experts that want it. An expert's rows are ordered by
// source rank and then token, since a row's place is the counts of earlier sources plus the ordinal in its record.
#pragma once

#include "kernels/low_latency/receive.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// A warp's work: one piece of one message. Tokens count slowest, so that a short batch is over early.
struct Delivery {
  unsigned token, source, piece;

  __device__ Delivery(const Exchange& p, unsigned item) {
    const unsigned message = item / p.receive_cut.pieces;
    token = message / p.ranks, source = message % p.ranks, piece = item % p.receive_cut.pieces;
  }

  // This lane's column. It is stale if the source has fewer tokens.
  __device__ Record record(const Exchange& p, int phase) const {
    if (token >= p.shape.capacity || lane() >= p.topk) return {-1};
    return p.region.records(phase, source)[token * p.topk + lane()];
  }
};

// The phase is not yet known, but fetching from all three takes no longer than from one.
__device__ inline void prefetch_routing(const Exchange& p, const Delivery& delivery) {
  const int source = warp(), phase = lane();
  if (phase >= kPhases) return;
  if (delivery.token < p.shape.capacity)
    prefetch_line(p.region.records(phase, delivery.source) + delivery.token * p.topk);
  if (source < p.ranks) {
    prefetch_line(p.region.counts(phase, source));
    prefetch_line(p.region.counts(phase, source) + p.local_experts);
  }
}

// Lane r has what source r sent.
struct Totals {
  unsigned tokens = 0, pairs = 0;
};

__device__ inline int rows_before(const Exchange& p, const Turn& turn, int source, int expert) {
  constexpr int kBatch = 8;
  int rows = 0;
#pragma unroll 1
  for (int first = 0; first < source; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < source && turn.ranks.has(first + i)) rows += p.region.counts(turn.phase, first + i)[expert];
    }
  }
  return rows;
}

__device__ inline void fan_out(const LowLatencyDispatchParams& p, const Turn& turn, const Totals& totals,
                               const Delivery& delivery, Record record) {
  const auto [token, source, piece] = delivery;
  const bool wanted = token < from_lane(source, totals.tokens) && record.expert >= 0;
  unsigned columns = lanes_where(wanted);
  if (!columns) return;

  const Region& region = p.region;
  const byte* message = region.message(turn.phase, source, token);
  Stretch stretch(p.receive_cut, piece);
  stretch.load(message);
  const unsigned word = piece * kWarpSize + lane();  // A piece has at most 32 groups.
  const uint32_t scale =
      word < region.scale_words ? reinterpret_cast<const uint32_t*>(message + region.row_bytes)[word] : 0;

  const unsigned room = p.ranks * p.shape.capacity;
  const unsigned place = wanted ? rows_before(p, turn, source, record.expert) + record.ordinal : 0;
  const unsigned row = record.expert * room + place;
  const unsigned earlier_pairs = __reduce_add_sync(kAllLanes, lane() < source ? totals.pairs : 0);
  if (wanted && piece == 0) {
    p.source_tokens[row] = token;
    p.returns->entries()[earlier_pairs + record.pair] = {row, source, token * p.topk + lane()};
  }

#pragma unroll 1
  while (columns) {
    const int column = lowest_bit(columns), expert = from_lane(column, int{record.expert});
    const unsigned at = from_lane(column, place);
    columns &= lanes_where(record.expert != expert);  // An expert that is named twice gets one row.
    stretch.store(p.out + size_t{expert * room + at} * region.row_bytes);
    if (word < region.scale_words) p.scales[size_t{expert * region.scale_words + word} * room + at] = scale;
  }
}

// By a block's workers. A warp takes an expert, and lane r its count from source r.
__device__ inline void summarize(const LowLatencyDispatchParams& p, const Turn& turn, const Totals& totals) {
#pragma unroll 2
  for (int expert = warp(); expert < p.local_experts; expert += workers()) {
    const int count = turn.ranks.has(lane()) ? p.region.counts(turn.phase, lane())[expert] : 0;
    const int through = inclusive_sum(count);
    if (lane() < p.ranks) p.ranges[expert * p.ranks + lane()] = int64_t{through - count} << 32 | count;
    if (lane() == kWarpSize - 1) {
      p.counts[expert] = through;
      if (p.total_counts) atomicAdd(&p.total_counts[expert], through);
    }
  }
  const unsigned pairs = __reduce_add_sync(kAllLanes, totals.pairs);
  if (threadIdx.x == 0) *p.returns = {turn.number, turn.ranks, pairs};
}

}  // namespace detail

// The last block writes the counts, and the others the rows.
__global__ void __launch_bounds__((LowLatencyDispatchParams::kMaxReceiveWorkers + 1) * kWarpSize, 1)
    dispatch_receive_kernel(const __grid_constant__ LowLatencyDispatchParams p) {
  __shared__ Door door;
  if (!is_worker()) return keep_receive_door(p, door, nullptr);
  const unsigned blocks = gridDim.x - 1;
  unsigned item = first_warp_item(blocks);
  detail::Delivery delivery(p, item);

  detail::prefetch_routing(p, delivery);
  const int phase = door.await_phase();
  Record record = delivery.record(p, phase);
  detail::Totals totals;
  if (lane() < p.ranks) {
    totals.tokens = p.region.ledger().hello[phase][lane()].tokens;
    totals.pairs = p.region.counts(phase, lane())[p.local_experts];
  }
  const Turn turn = door.await_turn();
  if (!turn.ranks.has(lane())) totals = {};
  if (blockIdx.x == blocks) return detail::summarize(p, turn, totals);

  const unsigned most_tokens = __reduce_max_sync(kAllLanes, totals.tokens);
  while (delivery.token < most_tokens) {
    detail::fan_out(p, turn, totals, delivery, record);
    delivery = {p, item += blocks * workers()};
    if (delivery.token < most_tokens) record = delivery.record(p, turn.phase);
  }
}

}  // namespace deep_ep
