// The two halves of a low-latency combine (halves.cuh). The send follows the return list that the dispatch wrote, and
// writes each expert output row to the rank that the token came from, into the return row for its (token, top-k
// column). The receive multiplies a token's return rows by their weights and adds them in column order, so the result
// does not depend on timing.
#pragma once

#include "device/sum.cuh"
#include "kernels/low_latency/receive.cuh"
#include "kernels/low_latency/send.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

// Each worker warp copies one chunk of one pair of the return list at a time. Delivery is described in
// fixed_places.cuh.
template <class Delivery>
struct CombineSend {
  using Params = LowLatencyCombineParams;
  static constexpr int kMaxWorkers = Params::kMaxSendWorkers, kBlocksPerSm = 1;

  template <bool kTraced>
  __device__ static void run(const Params& p, ControlChannel& channel, Share share) {
    if (!is_worker()) return control_send<kTraced>(p, channel, share, p.returns);
    const Chunking& chunking = p.send_chunking;
    // Pairs are loaded ahead of use, the first even before the count is known, so the index is clamped to the list's
    // room.
    const auto pair_of = [&](unsigned item) {
      return p.returns->pairs()[min(item / chunking.chunks_per_row, p.most_pairs - 1)];
    };
    unsigned item = first_warp_item(share);
    ReturnList::Pair next = pair_of(item);
    const unsigned count = p.returns->count;

    const LowLatencyCall call = channel.await_call();
    typename Delivery::RowSink sink(share);
#pragma unroll 1
    while (item < count * chunking.chunks_per_row) {
      const unsigned index = item / chunking.chunks_per_row, chunk_in_row = item % chunking.chunks_per_row;
      RowChunk chunk(chunking, chunk_in_row);
      const ReturnList::Pair pair = next;
      next = pair_of(item += share.count * workers());
      if (!call.ranks.has(pair.source)) continue;
      const byte* row = p.x + size_t{pair.row} * p.region.row_bytes;
      sink.send(p, call, index, pair, row, chunk);
      if (kTraced && chunk_in_row == 0 && lane() == 0) record_row(*call.record, pair.source);
    }
    ControlChannel::leave();
  }
};

namespace detail {

// One token's routing, held by a warp. Lane k has the weight of top-k column k, and the rank that holds its expert.
struct TokenRouting {
  static constexpr unsigned kNoRank = ~0u;

  unsigned expert_rank = kNoRank;
  float weight = 0;

  __device__ TokenRouting(const LowLatencyCombineParams& p, unsigned token) {
    if (token >= p.tokens) return;
    if (lane() < p.topk) weight = p.weights[token * p.topk + lane()];
    const int64_t id = column_id(p, token);
    check_expert(p, id, token);
    if (is_expert(p, id)) expert_rank = unsigned(id) / p.local_experts;
  }

  // A bit for each column that names an expert.
  __device__ unsigned with_expert() const { return lanes_where(expert_rank != kNoRank); }
  // A bit for each column whose expert is on one of `ranks`.
  __device__ unsigned served_by(const GroupSet& ranks) const {
    return lanes_where(expert_rank != kNoRank && ranks.has(expert_rank));
  }
};

// Returns this lane's vector of a token's weighted sum over the columns whose bits are set in `columns`. `rows`
// gives that vector's address in the return row of each column, and lane k passes the weight of column k. The other
// columns add zeros, which saves a branch for each. Called by a whole warp; lanes beyond the end of the row pass false
// for `in_row`.
template <class T, class ReturnRows>
__device__ uint4 weighted_sum(const Exchange& p, ReturnRows rows, unsigned columns, float weight, bool in_row) {
  if (!(columns >> lane() & 1)) weight = 0;
  if (!in_row) columns = 0;
  VectorSum<T> sum;
#pragma unroll 1
  for (int first = 0; first < p.topk; first += kVectorsPerLane) {
    uint4 vectors[kVectorsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      const byte* vector = rows.next(p, first + i);
      if (columns >> first >> i & 1) vectors[i] = load_vector(vector);
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) sum.add(vectors[i], from_lane(first + i, weight));
  }
  return sum.rounded();
}

}  // namespace detail

// Each worker warp sums 32 vectors of one token at a time, with one vector in each lane. If the call has failed, it
// writes NaN instead.
template <class T, class Delivery>
struct CombineReceive {
  using Params = LowLatencyCombineParams;
  static constexpr int kMaxWorkers = Params::kMaxReceiveWorkers, kBlocksPerSm = 1;

  template <bool kTraced>
  __device__ static void run(const Params& p, ControlChannel& channel) {
    if (!is_worker()) return control_receive<kTraced>(p, channel, p.returns);
    const Chunking& chunking = p.receive_chunking;
    LowLatencyCall call;
    unsigned item = first_warp_item({blockIdx.x, gridDim.x});
    // The loop runs at least once, because even a warp without work must arrive at the control channel's barriers.
#pragma unroll 1
    for (bool call_known = false;; call_known = true) {
      const unsigned token = item / chunking.chunks_per_row, at = item % chunking.chunks_per_row * kWarpSize + lane();
      const detail::TokenRouting routing(p, token);
      typename Delivery::ReturnRows rows(p, token);
      if (!call_known) call.phase = channel.await_phase();

      // A warp starts its first sum before the control warp has checked the senders, and assumes that all are accepted.
      // If that proves wrong for this token, it repeats the sum.
      const unsigned served = call_known ? routing.served_by(call.ranks) : routing.with_expert();
      rows.start(p, call.phase, at * kVectorBytes);
      const uint4 sum = detail::weighted_sum<T>(p, rows, served, routing.weight, at < chunking.vectors);
      if (!call_known) {
        call = channel.await_call();
        if (routing.served_by(call.ranks) != served) continue;
      }

      if (token < p.tokens && at < chunking.vectors) {
        const uint4 poison{~0u, ~0u, ~0u, ~0u};
        reinterpret_cast<uint4*>(p.out)[size_t{token} * chunking.vectors + at] = call.ok ? sum : poison;
      }
      if ((item += gridDim.x * workers()) >= p.tokens * chunking.chunks_per_row) break;
    }
    if (kTraced) ControlChannel::leave();
  }
};

}  // namespace deep_ep
