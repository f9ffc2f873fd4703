// The send of a low-latency dispatch. It fills this rank's segment in each target's region (layout/region.hpp),
// which dispatch_receive.cuh then unpacks. Its shares have two roles:
//
//   - The first `p.routers` shares are routers. They write each target's token counts and routing records, from which
//     the target computes the output rows of every token.
//   - The other shares load each token once, and write it once to each rank that has any of its experts.
//
// The template parameter Delivery says where those writes go (fixed_places.cuh).
#pragma once

#include <type_traits>

#include "device/fp8.cuh"
#include "kernels/low_latency/send.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// Computes the routing for one target rank: for each of the target's experts, it numbers this rank's tokens in
// ascending order. It works on kTokens tokens at a time, with a bit in shared memory for each (expert, token). A
// token's ordinal is the number of bits before its own, which does not depend on thread timing, and which counts a
// token once even if it names an expert twice.
//
// All worker warps of a router call prefetch, clear, mark and write_routing together.
class Router {
  static constexpr int kWords = LowLatencyDispatchParams::kBitmapWords, kTokens = kWords * kWarpSize;

 public:
  __device__ explicit Router(const LowLatencyDispatchParams& p)
      : p_(p), bits_(reinterpret_cast<uint32_t*>(shared_memory())), counts_(bits_ + p.local_experts * kWords) {}

  // Starts fetching the expert ids of the first kTokens tokens.
  __device__ void prefetch() const {
    const unsigned offset = threadIdx.x * kLineBytes;
    if (offset < min(p_.tokens, kTokens) * p_.topk * p_.shape.experts.id_bytes()) prefetch_line(p_.ids + offset);
  }

  // Zeroes the bitmaps and counts. The workers must synchronize before they call mark.
  __device__ void clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < p_.local_experts * (kWords + 1) + 1; i += threads()) bits_[i] = 0;
  }

  // Sets the bits of up to kTokens tokens from `first` on. The workers must synchronize before and after this.
  __device__ void mark(int target, int first) const {
#pragma unroll 1
    for (unsigned at = first * p_.topk + threadIdx.x; at < end_of(first); at += threads()) {
      const unsigned token = at / p_.topk - first;
      if (const int expert = local_expert(at, target); expert >= 0) {
        atomicOr(&word(expert, token / kWarpSize), 1u << token % kWarpSize);
      }
    }
  }

  // Writes all routing records and counts to `target`. The caller has marked the first kTokens tokens and synchronized;
  // this marks any further tokens itself.
  template <class TokenSink>
  __device__ void write_routing(int target, const LowLatencyCall& call, const TokenSink& sink) const {
    int32_t* counts = sink.segment(p_, call, target);
    RoutingRecord* records = p_.region.records_after(counts);
    uint32_t& pairs = counts_[p_.local_experts];

    for (int first = 0;; first += kTokens) {
#pragma unroll 1
      for (unsigned at = first * p_.topk + threadIdx.x; at < end_of(first); at += threads()) {
        const int expert = local_expert(at, target);
        RoutingRecord record{-1};
        if (expert >= 0) {
          record = {int16_t(expert), uint16_t(ordinal_of(expert, at / p_.topk - first)), atomicAdd(&pairs, 1)};
          sink.note_pair(p_, target, at, record.pair);
        }
        records[at] = record;
      }
      ControlChannel::sync_workers();  // All ordinals must be computed before the bitmaps and counts change.

      const bool last = first + kTokens >= p_.tokens;
#pragma unroll 1
      for (int expert = threadIdx.x; expert < p_.local_experts; expert += threads()) {
        uint32_t count = counts_[expert];
#pragma unroll
        for (int i = 0; i < kWords; ++i) count += __popc(word(expert, i)), word(expert, i) = 0;
        counts_[expert] = count;
        if (last) counts[expert] = count;
      }
      if (last) break;
      ControlChannel::sync_workers();  // The bitmaps must be clear before the next tokens are marked.
      mark(target, first + kTokens);
      ControlChannel::sync_workers();  // All bits must be set before the next ordinals are computed.
    }
    if (threadIdx.x == 0) counts[p_.local_experts] = pairs;
    sink.finish_routing(p_, call, target);
  }

 private:
  __device__ static int threads() { return workers() * kWarpSize; }
  __device__ unsigned end_of(int first) const { return min(first + kTokens, p_.tokens) * p_.topk; }
  __device__ uint32_t& word(int expert, int index) const { return bits_[index * p_.local_experts + expert]; }

  // The target's local expert that element `at` of the flattened ids names, or -1 if it names none.
  __device__ int local_expert(unsigned at, int target) const {
    const uint64_t expert = uint64_t(p_.shape.experts.read(p_.ids, at)) - target * p_.local_experts;
    return expert < p_.local_experts ? int(expert) : -1;
  }

  // The number of earlier tokens that go to `expert`. `token` counts from the first token in the bitmaps.
  __device__ int ordinal_of(int expert, unsigned token) const {
    int count = counts_[expert] + bits_below(word(expert, token / kWarpSize), token % kWarpSize);
#pragma unroll 1
    for (int i = 0; i < token / kWarpSize; ++i) count += __popc(word(expert, i));
    return count;
  }

  const LowLatencyDispatchParams& p_;
  uint32_t* bits_;
  uint32_t* counts_;  // Each expert's tokens before those in the bitmaps, followed by the number of pairs.
};

// One thread's 16-byte vector of a token, in the form in which it is sent. A block sends one chunk of a token at a
// time, with a vector in each worker thread. `T` is the type to cast to FP8 from, or void to send the row unchanged.
template <class T>
class TokenVector {
 public:
  // Loads and casts this thread's vector, and finds the ranks that have the token's experts. `chunk_index` is token x
  // chunks_per_row + chunk_in_row. Called by whole warps.
  __device__ void load(const LowLatencyDispatchParams& p, unsigned chunk_index) {
    const Chunking& chunking = p.send_chunking;
    token_ = chunk_index / chunking.chunks_per_row;
    at_ = chunk_index % chunking.chunks_per_row * chunking.per_chunk + threadIdx.x;
    in_row_ = threadIdx.x < chunking.per_chunk && at_ < chunking.vectors;

    constexpr int kReads = std::is_void_v<T> ? 1 : 2;  // Two vectors of 16-bit values make one of FP8.
    uint4 read[kReads] = {};
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      if (in_row_)
        read[i] =
            load_vector(reinterpret_cast<const uint4*>(p.x) + (size_t{token_} * chunking.vectors + at_) * kReads + i);
    }
    const int64_t id = column_id(p, token_);
    if constexpr (std::is_void_v<T>) {
      value_.vector = read[0];
    } else {
      value_ = quantize<T>(read[0], read[1], p.shape.cast != Cast::kFp8);
    }
    const int expert_rank = unsigned(id) / p.local_experts;
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
      const bool in_rank_block = is_expert(p, id) && rank_block_of(expert_rank) == rank_block;
      ranks_.rank_blocks[rank_block] = {__reduce_or_sync(kAllLanes, in_rank_block ? 1u << lane_of(expert_rank) : 0)};
    }
    check_expert(p, id, token_);
  }

  // Stores the vector in the token's message for each of its targets.
  template <class TokenSink>
  __device__ void push(const LowLatencyDispatchParams& p, const LowLatencyCall& call, const TokenSink& sink) const {
    for_each_target(p, call, ranks_, in_row_, [&](int target) { store(p, sink.message(p, call, target, token_)); });
  }

  // Counts the token in the trace, once for each target.
  __device__ void trace(const LowLatencyDispatchParams& p, const LowLatencyCall& call) const {
    if (at_ >= kWarpSize) return;  // Only the first warp of the token's first chunk counts.
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
      if ((ranks_.rank_blocks[rank_block] & call.ranks.rank_blocks[rank_block]).has(lane()))
        record_row(*call.record, lane_rank(rank_block));
    }
  }

  __device__ const GroupSet& ranks() const { return ranks_; }

 private:
  // Stores the vector into a message. After a cast, the first thread of each scale group also stores the scale.
  __device__ void store(const LowLatencyDispatchParams& p, byte* message) const {
    store_vector(reinterpret_cast<uint4*>(message) + at_, value_.vector);
    if (std::is_void_v<T> || at_ % Quantized::kLanesPerGroup != 0) return;
    byte* scales = message + p.region.row_bytes;
    const unsigned scale_group = at_ / Quantized::kLanesPerGroup;
    if (p.shape.cast == Cast::kFp8Ue8m0) {
      scales[scale_group] = byte(__float_as_uint(value_.scale) >> 23);  // The biased exponent.
    } else {
      reinterpret_cast<float*>(scales)[scale_group] = value_.scale;
    }
  }

  unsigned token_, at_;  // `at_` is the vector's index in the row.
  bool in_row_;          // False if this thread lies beyond the end of the chunk or the row.
  GroupSet ranks_;       // The ranks that have any of the token's experts.
  Quantized value_;
};

// The work of a router's worker warps. Share s handles targets s, s + p.routers, and so on. It marks the first
// target's tokens while the control warp is still waiting for the phase.
template <class TokenSink>
__device__ void route_tokens(const LowLatencyDispatchParams& p, const ControlChannel& channel, Share share) {
  const Router router(p);
  router.prefetch();
  const TokenSink sink(p);
  LowLatencyCall call;
#pragma unroll 1
  for (int target = share.index;;) {
    router.clear();
    ControlChannel::sync_workers();  // The bitmaps must be clear before any bit is set.
    router.mark(target, 0);
    // All bits must be set before write_routing reads them. For the first target, await_call is that barrier.
    target == share.index ? void(call = channel.await_call()) : ControlChannel::sync_workers();
    if (call.ranks.has(target)) router.write_routing(target, call, sink);
    if ((target += p.routers) >= p.ranks) return;
    ControlChannel::sync_workers();  // All workers must be done with this target before shared memory is cleared.
  }
}

// The work of the worker warps for a share that sends tokens. It loads and casts its first chunk while the control warp
// is still waiting for the phase.
template <bool kTraced, class T, class TokenSink>
__device__ void send_tokens(const LowLatencyDispatchParams& p, const ControlChannel& channel, Share share) {
  const unsigned chunks_per_step = TokenSink::chunks_per_step(p), first = (share.index - p.routers) * chunks_per_step;
  TokenSink sink(p);
  LowLatencyCall call;
#pragma unroll 1
  for (unsigned start = first; start < p.tokens * p.send_chunking.chunks_per_row;
       start += (share.count - p.routers) * chunks_per_step) {
    sink.begin_step(p, start / p.send_chunking.chunks_per_row);
    TokenVector<T> token_vector;
    for (unsigned chunk_in_row = 0; chunk_in_row < chunks_per_step; ++chunk_in_row) {
      token_vector.load(p, start + chunk_in_row);
      // The host makes no more shares than there is work for, so every share gets here exactly once.
      if (start + chunk_in_row == first) call = channel.await_call();
      token_vector.push(p, call, sink);
      if (kTraced) token_vector.trace(p, call);
    }
    sink.finish_step(p, call, token_vector.ranks());
  }
}

}  // namespace detail

// A dispatch's `Send` for halves.cuh. `T` is as in TokenVector.
template <class T, class Delivery>
struct DispatchSend {
  using Params = LowLatencyDispatchParams;
  static constexpr int kMaxWorkers = Params::kMaxSendWorkers, kBlocksPerSm = Params::kSendBlocksPerSm;

  template <bool kTraced>
  __device__ static void run(const Params& p, ControlChannel& channel, Share share) {
    if (!is_worker()) return control_send<kTraced>(p, channel, share, nullptr);
    using TokenSink = typename Delivery::TokenSink;
    share.index < p.routers ? detail::route_tokens<TokenSink>(p, channel, share)
                            : detail::send_tokens<kTraced, T, TokenSink>(p, channel, share);
    ControlChannel::leave();
  }
};

}  // namespace deep_ep
