// Low-latency dispatch, the send: a token is cast once, and pushed once to each rank that has one of its experts.
// Meanwhile blocks of their own, the routers, tell each rank which row of which expert every token is to get.
// What is for remote ranks goes into the staging area, and is put from there.
#pragma once

#include <type_traits>

#include "device/fp8.cuh"
#include "kernels/low_latency/send.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// Numbers the tokens of each of one rank's experts in ascending order. A bit for each (expert, token) makes that
// independent of timing, and counts a token once even if it names an expert twice.
class Router {
  static constexpr int kWords = LowLatencyDispatchParams::kBitmapWords, kTokens = kWords * kWarpSize;

 public:
  __device__ explicit Router(const LowLatencyDispatchParams& p)
      : p_(p), bits_(reinterpret_cast<uint32_t*>(shared_memory())), counts_(bits_ + p.local_experts * kWords) {}

  // By the workers. Starts fetching the first ids.
  __device__ void prefetch() const {
    const unsigned offset = threadIdx.x * kLineBytes;
    if (offset < min(p_.tokens, kTokens) * p_.topk * p_.shape.experts.id_bytes()) prefetch_line(p_.ids + offset);
  }

  // By the workers, before they meet at a barrier.
  __device__ void clear() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < p_.local_experts * (kWords + 1) + 1; i += threads()) bits_[i] = 0;
  }

  // By the workers, between two barriers. Sets the bits of the tokens from `first` on.
  __device__ void mark(int target, int first) const {
#pragma unroll 1
    for (unsigned at = first * p_.topk + threadIdx.x; at < end_of(first); at += threads()) {
      const unsigned token = at / p_.topk - first;
      if (const int expert = local_expert(at, target); expert >= 0) {
        atomicOr(&word(expert, token / kWarpSize), 1u << token % kWarpSize);
      }
    }
  }

  // By the workers, once the first tokens have been marked.
  __device__ void write_routing(int target, const LowLatencyCall& call) const {
    const Group& group = p_.context.group;
    int32_t* ours = p_.region.counts(call.phase, group.rank());
    int32_t* counts = group.is_mapped(target) ? group.at(target, ours) : p_.region.staged_counts(call.phase, target);
    RoutingRecord* records = p_.region.records_after(counts);
    uint32_t& pairs = counts_[p_.local_experts];

    for (int first = 0;; first += kTokens) {
#pragma unroll 1
      for (unsigned at = first * p_.topk + threadIdx.x; at < end_of(first); at += threads()) {
        const int expert = local_expert(at, target);
        records[at] = expert < 0 ? RoutingRecord{-1}
                                 : RoutingRecord{int16_t(expert), uint16_t(before(expert, at / p_.topk - first)),
                                                 atomicAdd(&pairs, 1)};
      }
      ControlChannel::sync_workers();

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
      ControlChannel::sync_workers();
      mark(target, first + kTokens);
      ControlChannel::sync_workers();
    }
    if (threadIdx.x == 0) counts[p_.local_experts] = pairs;

    if (group.is_mapped(target)) return;
    ControlChannel::sync_workers();
    if (warp() == 0) put_counted(p_, call.number, target, ours, counts, p_.region.routing_bytes(p_.tokens * p_.topk));
  }

 private:
  __device__ static int threads() { return workers() * kWarpSize; }
  __device__ unsigned end_of(int first) const { return min(first + kTokens, p_.tokens) * p_.topk; }
  __device__ uint32_t& word(int expert, int index) const { return bits_[index * p_.local_experts + expert]; }

  __device__ int local_expert(unsigned at, int target) const {
    const uint64_t expert = uint64_t(p_.shape.experts.read(p_.ids, at)) - target * p_.local_experts;
    return expert < p_.local_experts ? int(expert) : -1;
  }

  __device__ int before(int expert, unsigned token) const {
    int count = counts_[expert] + bits_below(word(expert, token / kWarpSize), token % kWarpSize);
#pragma unroll 1
    for (int i = 0; i < token / kWarpSize; ++i) count += __popc(word(expert, i));
    return count;
  }

  const LowLatencyDispatchParams& p_;
  uint32_t* bits_;
  uint32_t* counts_;
};

// One vector of a token as it travels. `T` is the type to cast from, or void for none.
template <class T>
class Outgoing {
 public:
  // A unit is one piece of a token, which a block sends with a vector in each thread.
  __device__ void load(const LowLatencyDispatchParams& p, unsigned chunk_index) {
    const Chunking& chunking = p.send_chunking;
    token_ = chunk_index / chunking.chunks_per_row;
    at_ = chunk_index % chunking.chunks_per_row * chunking.per_chunk + threadIdx.x;
    inside_ = threadIdx.x < chunking.per_chunk && at_ < chunking.vectors;

    constexpr int kReads = std::is_void_v<T> ? 1 : 2;
    uint4 read[kReads] = {};
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      if (inside_)
        read[i] =
            load_vector(reinterpret_cast<const uint4*>(p.x) + (size_t{token_} * chunking.vectors + at_) * kReads + i);
    }
    const int64_t id = column_id(p, token_);
    if constexpr (std::is_void_v<T>) {
      value_.vector = read[0];
    } else {
      value_ = quantize<T>(read[0], read[1], p.shape.cast != Cast::kFp8);
    }
    const int owner = unsigned(id) / p.local_experts;
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
      const bool in_rank_block = is_expert(p, id) && rank_block_of(owner) == rank_block;
      ranks_.rank_blocks[rank_block] = {__reduce_or_sync(kAllLanes, in_rank_block ? 1u << lane_of(owner) : 0)};
    }
    check_expert(p, id, token_);
  }

  __device__ void push(const LowLatencyDispatchParams& p, const LowLatencyCall& call) const {
    const Group& group = p.context.group;
    byte* ours = p.region.message(call.phase, group.rank(), token_);
    bool goes_far = false;
    for_each_target(p, call, inside_, [&](int target) {
      if (group.is_mapped(target)) return store(p, group.at(target, ours));
      goes_far = true;
    });
    if (goes_far) store(p, p.region.staged_message(call.phase, token_));
  }

  __device__ void record(const LowLatencyDispatchParams& p, const LowLatencyCall& call) const {
    if (at_ >= kWarpSize) return;  // That leaves the first warp of the first piece.
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
      if ((ranks_.rank_blocks[rank_block] & call.ranks.rank_blocks[rank_block]).has(lane()))
        record_row(*call.record, lane_rank(rank_block));
    }
  }

  // By the workers, once they have pushed all pieces of the token. They take its remote ranks in turn.
  __device__ void put(const LowLatencyDispatchParams& p, const LowLatencyCall& call) const {
    const Group& group = p.context.group;
    ControlChannel::sync_workers();
    int puts = 0;
    for_each_target(p, call, true, [&](int target) {
      if (group.is_mapped(target) || puts++ % workers() != warp()) return;
      put_counted(p, call.number, target, p.region.message(call.phase, group.rank(), token_),
                  p.region.staged_message(call.phase, token_), p.region.message_bytes());
    });
  }

 private:
  template <class Visit>
  __device__ void for_each_target(const Exchange& p, const LowLatencyCall& call, bool active, Visit visit) const {
    for (int rank_block = 0; rank_block < p.context.group.rank_blocks(); ++rank_block) {
#pragma unroll 1
      for (RankSet left = active ? ranks_.rank_blocks[rank_block] & call.ranks.rank_blocks[rank_block] : RankSet{};
           left.any();) {
        visit(rank_block * kWarpSize + pop(left));
      }
    }
  }

  __device__ void store(const LowLatencyDispatchParams& p, byte* message) const {
    store_vector(reinterpret_cast<uint4*>(message) + at_, value_.vector);
    if (std::is_void_v<T> || at_ % Quantized::kLanesPerGroup != 0) return;
    byte* scales = message + p.region.row_bytes;
    const unsigned group = at_ / Quantized::kLanesPerGroup;
    if (p.shape.cast == Cast::kFp8Ue8m0) {
      scales[group] = byte(__float_as_uint(value_.scale) >> 23);  // The biased exponent.
    } else {
      reinterpret_cast<float*>(scales)[group] = value_.scale;
    }
  }

  unsigned token_, at_;
  bool inside_;
  GroupSet ranks_;
  Quantized value_;
};

__device__ inline void route_tokens(const LowLatencyDispatchParams& p, const ControlChannel& channel) {
  const Router router(p);
  router.prefetch();
  LowLatencyCall call;
#pragma unroll 1
  for (int target = blockIdx.x;;) {
    router.clear();
    ControlChannel::sync_workers();
    router.mark(target, 0);
    target == blockIdx.x ? void(call = channel.await_call()) : ControlChannel::sync_workers();
    if (call.ranks.has(target)) router.write_routing(target, call);
    if ((target += p.routers) >= p.ranks) return;
    ControlChannel::sync_workers();
  }
}

template <bool kTraced, class T>
__device__ void send_tokens(const LowLatencyDispatchParams& p, const ControlChannel& channel) {
  // Across nodes a block takes all pieces of a token, so that it crosses in one put.
  const unsigned run = kAcrossNodes ? unsigned{p.send_chunking.chunks_per_row} : 1,
                 first = (blockIdx.x - p.routers) * run;
  LowLatencyCall call;
#pragma unroll 1
  for (unsigned start = first; start < p.tokens * p.send_chunking.chunks_per_row;
       start += (gridDim.x - p.routers) * run) {
    Outgoing<T> outgoing;
    for (unsigned chunk_in_row = 0; chunk_in_row < run; ++chunk_in_row) {
      outgoing.load(p, start + chunk_in_row);
      if (start + chunk_in_row == first) call = channel.await_call();  // Every block has a first.
      outgoing.push(p, call);
      if (kTraced) outgoing.record(p, call);
    }
    if (kAcrossNodes) outgoing.put(p, call);
  }
}

}  // namespace detail

template <bool kTraced, class T>
__global__ void __launch_bounds__((LowLatencyDispatchParams::kMaxSendWorkers + 1) * kWarpSize, 2)
    dispatch_send_kernel(const __grid_constant__ LowLatencyDispatchParams p) {
  __shared__ ControlChannel channel;
  if (!is_worker()) return control_send<kTraced>(p, channel, nullptr);
  blockIdx.x < p.routers ? detail::route_tokens(p, channel) : detail::send_tokens<kTraced, T>(p, channel);
  ControlChannel::leave();
}

}  // namespace deep_ep
