// Every normal-mode kernel opens with a handshake among all ranks. A peer's hello proves that its previous kernel has
// ended, so the ring may take a new shape, and it shows that the peer is making the same call.
#pragma once

#include "kernels/normal/trace.cuh"
#include "kernels/wait.cuh"

namespace deep_ep {

struct Call {
  uint64_t number;                // From 1.
  uint64_t last_sequence_number;  // Of earlier calls; the same on all ranks.
  int most_tokens;                // On any rank.
  bool ok;

  // The flag value that stands for step `index` of this call.
  __device__ uint64_t sequence_number(unsigned index) const { return last_sequence_number + 1 + index; }
};

__device__ inline uint64_t next_call_number(const Group& group) { return group.control().progress.calls + 1; }

// Where to write our greeting for `peer`: into its window, or else where open_call will put it from.
__device__ inline Handshake& handshake_for(const Group& group, uint64_t call, int peer) {
  return group.is_mapped(peer) ? *group.at(peer, &group.control().handshakes[call % 2][group.rank()])
                               : link_control(group).handshakes_out[call % 2][peer];
}

// What a kernel brings to the handshake.
struct CallInfo {
  bool traced;
  int tokens;
  uint64_t route = 0;
  int slots = 0;
  int handshake_bytes = sizeof(CallHeader);
  uint64_t start_ns = 0;  // If it has worked before the handshake.
};

namespace detail {

// Our greeting of two calls ago has been read, source and flag alike, since every peer has greeted us after that call.
__device__ inline void send_headers(const Group& group, const CallHeader& ours, int bytes) {
  Control& control = group.control();
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    if (const int peer = lane_rank(rank_block); peer < group.size())
      handshake_for(group, ours.call, peer).header = ours;
  }
  release_writes();

  uint64_t* flag = control.arrived[ours.call % 2].from(group.rank());
  for (int rank_block = 0; rank_block < group.rank_blocks() && lane_rank(rank_block) < group.size(); ++rank_block) {
    const int peer = lane_rank(rank_block);
    if (group.is_mapped(peer)) {
      signal_word(group, flag, peer, ours.call);
    } else {
      network::put_by_thread(&control.handshakes[ours.call % 2][group.rank()], &handshake_for(group, ours.call, peer),
                             bytes, {flag, ours.call}, group.topology.pe[peer]);
    }
  }
}

__device__ inline Call exchange_headers(const Context& context, const CallInfo& info) {
  const Group& group = context.group;
  Control& control = group.control();
  Call call{next_call_number(group), control.progress.last_sequence_number, 0, false};
  const Span span = info.slots ? kSecondSpan : kFirstSpan;
  const bool records = info.traced && blockIdx.x == 0;
  const uint64_t record =
      records ? enter_record(context, call.number, info.route, info.tokens, span, info.start_ns) : 0;
  if (lanes_where(has_failed(context))) return call;

  const CallHeader ours{context.signature, call.number, info.route, info.slots, info.tokens};
  if (blockIdx.x == 0) send_headers(group, ours, info.handshake_bytes);

  Stopwatch watch(context, info.traced, span, record, false);
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet ranks = group.everyone_in(rank_block);
    const bool came = wait(context, control.arrived[call.number % 2].rank_blocks[rank_block], ranks, call.number,
                           {nullptr, rank_block}, watch);
    watch.lap(lane_rank(rank_block));
    if (!came) return call;

    const Handshake* handshakes = control.handshakes[call.number % 2] + rank_block * kWarpSize;
    const CallHeader theirs = ranks.has(lane()) ? handshakes[lane()].header : ours;
    const bool agrees = theirs.signature == ours.signature && theirs.route == ours.route && theirs.slots == ours.slots;
    if (const unsigned others = lanes_where(!agrees)) {
      fail_by_mismatch(context, rank_block, {others}, handshakes[lowest_bit(others)].header);
      return call;
    }
    call.most_tokens = max(call.most_tokens, __reduce_max_sync(kAllLanes, theirs.tokens));
  }
  call.ok = true;
  return call;
}

}  // namespace detail

// By every block. The hello also publishes what block 0 has written into the greetings so far.
__device__ inline Call open_call(const Context& context, const CallInfo& info) {
  __shared__ Call call;
  __syncthreads();
  if (warp() == 0) {
    const Call result = detail::exchange_headers(context, info);
    if (lane() == 0) call = result;
  }
  __syncthreads();
  return call;
}

// By every block. The last one to finish prepares for the next call. If this call failed, that block alone is told so,
// and can spoil the outputs with nobody else still writing them.
[[nodiscard]] __device__ inline bool close_call(const Context& context, const Call& call, bool traced,
                                                uint64_t sequence_numbers_used, Span span = kFirstSpan) {
  Progress& progress = context.group.control().progress;
  bool must_poison = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // Our outputs, and our failure if any, before our count.
    if (atomicAdd(&progress.blocks_done, 1) == gridDim.x - 1) {
      __threadfence();  // The other blocks' likewise.
      progress.blocks_done = progress.producer_claims = progress.consumer_claims = progress.link_claims = 0;
      progress.calls = call.number;
      progress.last_sequence_number = call.last_sequence_number + sequence_numbers_used;
      must_poison = has_failed(context);
      if (traced) leave_record(context, span, must_poison);
    }
  }
  return __syncthreads_or(must_poison);
}

// A dispatch or combine uses a stamp for each unit that any rank's ring could carry.
[[nodiscard]] __device__ inline bool close_transfer(const Transfer& p, const Call& call, bool traced) {
  const uint64_t links = kAcrossNodes ? p.context.group.topology.most_links : 1;
  return close_call(p.context, call, traced, links * call.most_tokens * p.packet.chunks_per_row, kSecondSpan);
}

}  // namespace deep_ep
