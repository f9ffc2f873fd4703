// Low-latency dispatch, the receive: fans each message out to the experts that want it. An expert's rows are ordered by
// source rank and then token, since a row's place is the counts of earlier sources plus the ordinal in its record.
#pragma once

#include "kernels/low_latency/receive.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// A warp's work: one piece of one message. Tokens count slowest, so that a short batch is over early.
struct Delivery {
  unsigned token, source, chunk_in_row;

  __device__ Delivery(const Exchange& p, unsigned item) {
    const unsigned message = item / p.receive_chunking.chunks_per_row;
    token = message / p.ranks, source = message % p.ranks, chunk_in_row = item % p.receive_chunking.chunks_per_row;
  }

  // This lane's column. It is stale if the source has fewer tokens.
  __device__ RoutingRecord record(const Exchange& p, int phase) const {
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

// How much each source sent, spread over the lanes.
class Totals {
 public:
  __device__ Totals(const Exchange& p, int phase) : rank_blocks_(p.context.group.rank_blocks()) {
    for (int rank_block = 0; rank_block < rank_blocks(); ++rank_block) {
      if (const int source = lane_rank(rank_block); source < p.ranks) {
        tokens_[rank_block] = p.region.state().header(phase, source).tokens;
        pairs_[rank_block] = p.region.counts(phase, source)[p.local_experts];
      }
    }
  }

  __device__ void keep_only(const GroupSet& sources) {
    for (int rank_block = 0; rank_block < rank_blocks(); ++rank_block) {
      if (!sources.rank_blocks[rank_block].has(lane())) tokens_[rank_block] = pairs_[rank_block] = 0;
    }
  }

  __device__ unsigned tokens_of(int source) const { return from_lane(lane_of(source), tokens_[rank_block_of(source)]); }

  __device__ unsigned most_tokens() const {
    unsigned most = 0;
    for (int rank_block = 0; rank_block < rank_blocks(); ++rank_block) most = max(most, tokens_[rank_block]);
    return __reduce_max_sync(kAllLanes, most);
  }

  __device__ unsigned pairs_before(int source) const {
    unsigned pairs = 0;
    for (int rank_block = 0; rank_block < rank_blocks(); ++rank_block)
      pairs += lane_rank(rank_block) < source ? pairs_[rank_block] : 0;
    return __reduce_add_sync(kAllLanes, pairs);
  }

 private:
  __device__ int rank_blocks() const { return kRankBlocks == 1 ? 1 : rank_blocks_; }

  int rank_blocks_;
  unsigned tokens_[kRankBlocks] = {}, pairs_[kRankBlocks] = {};
};

__device__ inline int rows_before(const Exchange& p, const LowLatencyCall& call, int source, int expert) {
  constexpr int kBatch = 8;
  static_assert(kWarpSize % kBatch == 0);
  const int32_t* count = p.region.counts(call.phase, 0) + expert;
  int rows = 0;
#pragma unroll 1
  for (int first = 0; first < source; first += kBatch) {
    const unsigned earlier = call.ranks.rank_blocks[rank_block_of(first)].bits >> lane_of(first) &
                             RankSet::first(min(source - first, kBatch)).bits;
    int counts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, count = p.region.in_next_segment(count)) {
      if (earlier >> i & 1) counts[i] = *count;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows += counts[i];
  }
  return rows;
}

// A delivery's data, in a warp's registers. It is loaded before the source is known to take part. If it does not, the
// load has fetched stale bytes from its share, which are dropped.
class Parcel {
 public:
  __device__ Parcel(const LowLatencyDispatchParams& p, int phase, const Totals& totals, const Delivery& delivery,
                    RoutingRecord record)
      : delivery_(delivery),
        record_(record),
        columns_(lanes_where(delivery.token < totals.tokens_of(delivery.source) && record.expert >= 0)),
        chunk_(p.receive_chunking, delivery.chunk_in_row) {
    if (!columns_) return;
    const byte* message = p.region.message(phase, delivery.source, delivery.token);
    chunk_.load(message);
    if (word() < p.region.scale_words) scale_ = reinterpret_cast<const uint32_t*>(message + p.region.row_bytes)[word()];
  }

  __device__ void fan_out(const LowLatencyDispatchParams& p, const LowLatencyCall& call, const Totals& totals) const {
    const auto [token, source, chunk_in_row] = delivery_;
    if (!columns_ || !call.ranks.has(source)) return;
    const bool wanted = columns_ >> lane() & 1;
    const unsigned room = p.ranks * p.shape.capacity;
    const unsigned place = wanted ? rows_before(p, call, source, record_.expert) + record_.ordinal : 0;
    const unsigned row = record_.expert * room + place;
    const unsigned earlier_pairs = totals.pairs_before(source);
    if (wanted && chunk_in_row == 0) {
      p.source_tokens[row] = token;
      p.returns->entries()[earlier_pairs + record_.pair] = {row, source, token * p.topk + lane()};
    }

    const Region& region = p.region;
#pragma unroll 1
    for (unsigned columns = columns_; columns;) {
      const int column = lowest_bit(columns), expert = from_lane(column, int{record_.expert});
      const unsigned at = from_lane(column, place);
      columns &= lanes_where(record_.expert != expert);  // An expert that is named twice gets one row.
      chunk_.store(p.out + size_t{expert * room + at} * region.row_bytes);
      if (word() < region.scale_words) p.scales[size_t{expert * region.scale_words + word()} * room + at] = scale_;
    }
  }

 private:
  __device__ unsigned word() const {
    return delivery_.chunk_in_row * kWarpSize + lane();
  }  // A piece has at most 32 groups.

  Delivery delivery_;
  RoutingRecord record_;
  unsigned columns_;
  RowChunk chunk_;
  uint32_t scale_;
};

// By a block's workers. A warp takes an expert, and each lane its count from one source.
template <bool kTraced>
__device__ void summarize(const LowLatencyDispatchParams& p, const LowLatencyCall& call, const Totals& totals) {
#pragma unroll 2
  for (int expert = warp(); expert < p.local_experts; expert += workers()) {
    int total = 0;
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
      const int source = lane_rank(rank_block),
                count = call.ranks.has(source) ? p.region.counts(call.phase, source)[expert] : 0;
      const int through = total + inclusive_sum(count);
      if (source < p.ranks) p.ranges[expert * p.ranks + source] = int64_t{through - count} << 32 | count;
      total = kRankBlocks == 1 ? through : from_lane(kWarpSize - 1, through);
    }
    if (lane() == kWarpSize - 1) {
      p.counts[expert] = total;
      if (p.total_counts) atomicAdd(&p.total_counts[expert], total);
      if (kTraced) record_expert(*call.record, expert, total, p.local_experts);
    }
  }
  const unsigned pairs = totals.pairs_before(kMaxRanks);
  if (threadIdx.x == 0) *p.returns = {call.number, call.ranks, pairs};
}

}  // namespace detail

// The last block writes the counts, and the others the rows.
template <bool kTraced>
__global__ void __launch_bounds__((LowLatencyDispatchParams::kMaxReceiveWorkers + 1) * kWarpSize, 1)
    dispatch_receive_kernel(const __grid_constant__ LowLatencyDispatchParams p) {
  __shared__ ControlChannel channel;
  if (!is_worker()) return control_receive<kTraced>(p, channel, nullptr);
  const unsigned blocks = gridDim.x - 1;
  unsigned item = first_warp_item(blocks);
  detail::Delivery delivery(p, item);

  detail::prefetch_routing(p, delivery);
  const int phase = channel.await_phase();
  detail::Totals totals(p, phase);
  RoutingRecord record = delivery.record(p, phase);
  if (blockIdx.x == blocks) {
    const LowLatencyCall call = channel.await_call();
    totals.keep_only(call.ranks);
    detail::summarize<kTraced>(p, call, totals);
  } else {
    LowLatencyCall call;
#pragma unroll 1
    for (bool admitted = false;; admitted = true) {
      const detail::Parcel parcel(p, phase, totals, delivery, record);
      if (!admitted) call = channel.await_call(), totals.keep_only(call.ranks);
      parcel.fan_out(p, call, totals);
      delivery = {p, item += blocks * workers()};
      if (delivery.token >= totals.most_tokens()) break;
      record = delivery.record(p, phase);
    }
  }
  if (kTraced) ControlChannel::leave();
}

}  // namespace deep_ep
