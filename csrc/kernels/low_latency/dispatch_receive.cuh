// The receive of a low-latency dispatch. It copies each message that dispatch_send.cuh wrote into this rank's
// region to one output row for each local expert that the token names. It also writes the experts' row counts, and the
// return list for the combine.
//
// An expert's rows are ordered by source rank and then by token. That needs no atomics, because a row's position is the
// sum of the expert's counts from earlier sources plus the ordinal in the token's routing record.
#pragma once

#include "kernels/low_latency/receive.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// One work item of a warp: one chunk of one message. Items are ordered by token, then source, then chunk, so that a
// warp can stop at the first token index that no source has reached.
struct ReceiveItem {
  unsigned token, source, chunk_in_row;

  __device__ ReceiveItem(const Exchange& p, unsigned item) {
    const unsigned message = item / p.receive_chunking.chunks_per_row;
    token = message / p.ranks, source = message % p.ranks, chunk_in_row = item % p.receive_chunking.chunks_per_row;
  }

  // Loads the routing record of this lane's top-k column. If the source sent fewer tokens than this, the record is
  // stale and the caller must ignore it.
  __device__ RoutingRecord record(const Exchange& p, int phase) const {
    if (token >= p.shape.capacity || lane() >= p.topk) return {-1};
    return p.region.records(phase, source)[token * p.topk + lane()];
  }
};

// Prefetches the routing records of a warp's first item, and in warp w the counts from source w. The phase is not known
// yet, so three lanes fetch one phase each, which takes no longer than fetching one.
__device__ inline void prefetch_routing(const Exchange& p, const ReceiveItem& work) {
  const int source = warp(), phase = lane();
  if (phase >= kPhases) return;
  if (work.token < p.shape.capacity) prefetch_line(p.region.records(phase, work.source) + work.token * p.topk);
  if (source < p.ranks) {
    prefetch_line(p.region.counts(phase, source));
    prefetch_line(p.region.counts(phase, source) + p.local_experts);
  }
}

// The number of tokens that each source has, and of pairs that it sent here (see RoutingRecord). Each lane holds the
// numbers of one source in every rank block, so a whole warp must call the methods.
class SourceTotals {
 public:
  __device__ SourceTotals(const Exchange& p, int phase) : rank_blocks_(p.context.group.rank_blocks()) {
    for (int rank_block = 0; rank_block < rank_blocks(); ++rank_block) {
      if (const int source = lane_rank(rank_block); source < p.ranks) {
        tokens_[rank_block] = p.region.state().header(phase, source).tokens;
        pairs_[rank_block] = p.region.counts(phase, source)[p.local_experts];
      }
    }
  }

  // Zeroes the numbers of all other sources, whose data the receive does not accept.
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

  // The index in the return list at which the pairs of `source` begin.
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

// The number of rows that `expert` gets from the accepted sources before `source`. The counts are loaded in batches so
// that the loads overlap. Each lane may ask about a different expert.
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

// The data of one ReceiveItem, held in a warp's registers. A warp loads its first item before the control warp has said
// which sources are accepted. If this source is not, the load has read stale bytes from its segment, and fan_out drops
// them.
template <class Delivery>
class MessageChunk {
 public:
  __device__ MessageChunk(const LowLatencyDispatchParams& p, int phase, const SourceTotals& totals,
                          const ReceiveItem& work, RoutingRecord record)
      : work_(work),
        record_(record),
        columns_(lanes_where(work.token < totals.tokens_of(work.source) && record.expert >= 0)),
        chunk_(p.receive_chunking, work.chunk_in_row) {
    if (!columns_) return;
    const byte* message = Delivery::received_message(p, phase, work.source, work.token, totals.tokens_of(work.source));
    chunk_.load(message);
    if (scale_word() < p.region.scale_words)
      scale_ = reinterpret_cast<const uint32_t*>(message + p.region.row_bytes)[scale_word()];
  }

  // Stores the chunk and its scales in the row of each local expert that the token names. The warp that has the token's
  // first chunk also writes each row's source token and pair of the return list.
  __device__ void fan_out(const LowLatencyDispatchParams& p, const LowLatencyCall& call,
                          const SourceTotals& totals) const {
    const auto [token, source, chunk_in_row] = work_;
    if (!columns_ || !call.ranks.has(source)) return;
    const bool wanted = columns_ >> lane() & 1;
    const unsigned rows_per_expert = p.ranks * p.shape.capacity;
    const unsigned row_in_expert = wanted ? rows_before(p, call, source, record_.expert) + record_.ordinal : 0;
    const unsigned row = record_.expert * rows_per_expert + row_in_expert;
    const unsigned earlier_pairs = totals.pairs_before(source);
    if (wanted && chunk_in_row == 0) {
      p.source_tokens[row] = token;
      p.returns->pairs()[earlier_pairs + record_.pair] = {row, source,
                                                          Delivery::return_row(p, call.phase, source, token, record_)};
    }

    const Region& region = p.region;
#pragma unroll 1
    for (unsigned columns = columns_; columns;) {
      const int column = lowest_bit(columns), expert = from_lane(column, int{record_.expert});
      const unsigned at = from_lane(column, row_in_expert);
      columns &= lanes_where(record_.expert != expert);  // An expert that is named twice gets one row.
      chunk_.store(p.out + size_t{expert * rows_per_expert + at} * region.row_bytes);
      if (scale_word() < region.scale_words)
        p.scales[size_t{expert * region.scale_words + scale_word()} * rows_per_expert + at] = scale_;
    }
  }

 private:
  // The word of the token's scales that this lane copies. A row has at most 32 scale groups for each of its chunks, so
  // one word for each lane is enough.
  __device__ unsigned scale_word() const { return work_.chunk_in_row * kWarpSize + lane(); }

  ReceiveItem work_;
  RoutingRecord record_;
  unsigned columns_;  // A bit for each top-k column that names an expert of this rank.
  RowChunk chunk_;
  uint32_t scale_;
};

// Writes each expert's row count and its range of rows from each source, and the header of the return list. Called by
// the worker warps of one block: a warp takes one expert at a time, and each lane the count from one source.
template <bool kTraced, class Delivery>
__device__ void summarize(const LowLatencyDispatchParams& p, const LowLatencyCall& call, const SourceTotals& totals) {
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
  Delivery::note_sources(p, [&](int source) { return totals.pairs_before(source); });
  const unsigned pairs = totals.pairs_before(kMaxRanks);
  if (threadIdx.x == 0) *p.returns = {call.number, call.ranks, pairs};
}

}  // namespace detail

// A dispatch's `Receive` for halves.cuh. The last block writes the counts, and all other blocks copy rows. Delivery is
// described in fixed_places.cuh.
template <class Delivery>
struct DispatchReceive {
  using Params = LowLatencyDispatchParams;
  static constexpr int kMaxWorkers = Params::kMaxReceiveWorkers, kBlocksPerSm = 1;

  template <bool kTraced>
  __device__ static void run(const Params& p, ControlChannel& channel) {
    if (!is_worker()) return control_receive<kTraced>(p, channel, nullptr);
    const unsigned blocks = gridDim.x - 1;
    unsigned item = first_warp_item({blockIdx.x, blocks});
    detail::ReceiveItem work(p, item);

    detail::prefetch_routing(p, work);
    const int phase = channel.await_phase();
    detail::SourceTotals totals(p, phase);
    RoutingRecord record = work.record(p, phase);
    if (blockIdx.x == blocks) {
      const LowLatencyCall call = channel.await_call();
      totals.keep_only(call.ranks);
      detail::summarize<kTraced, Delivery>(p, call, totals);
    } else {
      LowLatencyCall call;
#pragma unroll 1
      for (bool call_known = false;; call_known = true) {
        const detail::MessageChunk<Delivery> message_chunk(p, phase, totals, work, record);
        // A warp waits for the accepted sources only after it has issued the loads of its first item.
        if (!call_known) call = channel.await_call(), totals.keep_only(call.ranks);
        message_chunk.fan_out(p, call, totals);
        work = {p, item += blocks * workers()};
        if (work.token >= totals.most_tokens()) break;
        record = work.record(p, phase);
      }
    }
    if (kTraced) ControlChannel::leave();
  }
};

}  // namespace deep_ep
