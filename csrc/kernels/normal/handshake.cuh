// The opening and closing of every normal-mode kernel that communicates. open_call exchanges a call header among all
// ranks. A peer's header proves that its previous kernel has ended, so the ring may be reused with another shape, and
// it shows whether the peer is making the same call. close_call advances the counters on the device for the next
// kernel.
#pragma once

#include "kernels/normal/trace.cuh"
#include "kernels/wait.cuh"

namespace deep_ep {

// The result of the handshake, which open_call returns to every thread.
struct Call {
  uint64_t number;                // The call number. It starts at 1, and every kernel with a handshake takes one.
  uint64_t last_sequence_number;  // The last one that earlier calls have reserved. It is the same on all ranks.
  int most_tokens;                // The largest number of tokens on any rank.
  bool ok;                        // False if the handshake or an earlier call has failed.

  // Returns the flag value for step `index` of this call, which is a chunk index or a round of bitmaps. The values grow
  // from call to call, so flags never need to be cleared.
  __device__ uint64_t sequence_number(unsigned index) const { return last_sequence_number + 1 + index; }
};

__device__ inline uint64_t next_call_number(const Group& group) { return group.own->progress.calls + 1; }

// Returns where this rank writes its handshake for `peer`. That is in the peer's window if it is mapped, and otherwise
// in a local buffer from which open_call puts it.
__device__ inline Handshake& handshake_for(const Group& group, uint64_t call, int peer) {
  return group.is_mapped(peer) ? *group.at(peer, &group.control().handshakes[call % 2][group.rank()])
                               : link_control(group).handshakes_out[call % 2][peer];
}

// A kernel's arguments to open_call. All ranks must agree on `route` and `slots`.
struct CallInfo {
  bool traced;
  int tokens;
  uint64_t route = 0;                        // The id of the route in use, or 0 in route_kernel.
  int slots = 0;                             // The number of slots in the ring, or 0 if the kernel moves no rows.
  int handshake_bytes = sizeof(CallHeader);  // Larger if token counts follow the header.
  uint64_t start_ns = 0;  // For tracing: when the kernel started, if it did work before the handshake.
};

namespace detail {

// Sends this rank's handshake to every rank, itself included. Called by one warp, with one lane for each peer.
//
// The buffers and flags are those of two calls ago. They are free, because this rank has received every peer's header
// for the previous call, which a peer sends only after it has finished the call before that.
__device__ inline void send_headers(const Group& group, const CallHeader& own_header, int bytes) {
  Control& control = group.control();
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    if (const int peer = lane_rank(rank_block); peer < group.size())
      handshake_for(group, own_header.call, peer).header = own_header;
  }
  release_writes();  // The handshakes must be visible before a peer sees the flag or the network card reads them.

  uint64_t* flag = control.arrived[own_header.call % 2].from(group.rank());
  for (int rank_block = 0; rank_block < group.rank_blocks() && lane_rank(rank_block) < group.size(); ++rank_block) {
    const int peer = lane_rank(rank_block);
    if (group.is_mapped(peer)) {
      signal_word(group, flag, peer, own_header.call);
    } else {
      network::put_by_thread(&control.handshakes[own_header.call % 2][group.rank()],
                             &handshake_for(group, own_header.call, peer), bytes, {flag, own_header.call},
                             group.topology.pe[peer]);
    }
  }
}

// Waits for the call headers of all ranks, and checks that they match this rank's. Called by the first warp of every
// block, but only block 0 sends. If an earlier call has failed, it neither sends nor waits.
__device__ inline Call exchange_headers(const Context& context, const CallInfo& info) {
  const Group& group = context.group;
  Control& control = group.control();
  Call call{next_call_number(group), group.own->progress.last_sequence_number, 0, false};
  const Span span = info.slots ? kSecondSpan : kFirstSpan;
  const bool writes_record = info.traced && blockIdx.x == 0;
  const uint64_t record =
      writes_record ? enter_record(context, call.number, info.route, info.tokens, span, info.start_ns) : 0;
  if (lanes_where(has_failed(context))) return call;

  const CallHeader own_header{context.signature, call.number, info.route, info.slots, info.tokens};
  if (blockIdx.x == 0) send_headers(group, own_header, info.handshake_bytes);

  Stopwatch watch(context, writes_record, span, record, false);
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet ranks = group.everyone_in(rank_block);
    const bool arrived = wait(context, control.arrived[call.number % 2].rank_blocks[rank_block], ranks, call.number,
                              {nullptr, rank_block}, WaitKind::kOpening, watch);
    watch.finish_rank_block(lane_rank(rank_block));
    if (!arrived) return call;
    acquire_puts(group);

    const Handshake* handshakes = control.handshakes[call.number % 2] + rank_block * kWarpSize;
    const CallHeader peer_header = ranks.has(lane()) ? handshakes[lane()].header : own_header;
    const bool agrees = peer_header.signature == own_header.signature && peer_header.route == own_header.route &&
                        peer_header.slots == own_header.slots;
    if (const unsigned mismatched = lanes_where(!agrees)) {
      fail_by_mismatch(context, rank_block, {mismatched}, handshakes[lowest_bit(mismatched)].header);
      return call;
    }
    call.most_tokens = max(call.most_tokens, __reduce_max_sync(kAllLanes, peer_header.tokens));
  }
  call.ok = true;
  return call;
}

// Counts this block as finished, and returns whether all others are. Called by one thread.
__device__ inline bool is_last_block(Progress& progress) {
  if (gridDim.x == 1) return true;
  __threadfence();  // Publishes this block's outputs, and any failure, before the block is counted.
  if (atomicAdd(&progress.blocks_done, 1) != gridDim.x - 1) return false;
  __threadfence();  // Makes the other blocks' outputs and failures visible to this last block.
  return true;
}

}  // namespace detail

// Runs the handshake. Called by all threads of every block. It also publishes what block 0 has already written through
// handshake_for, which is how route_kernel sends its counts.
__device__ inline Call open_call(const Context& context, const CallInfo& info) {
  __shared__ Call call;
  __syncthreads();  // Orders the block's earlier writes before the fence in send_headers.
  if (warp() == 0) {
    const Call result = detail::exchange_headers(context, info);
    if (lane() == 0) call = result;
  }
  __syncthreads();
  return call;
}

// Takes the place of open_call in a kernel that goes on with the call that has made a route, and so needs no handshake
// of its own. Called by all threads of every block, and is a block-wide barrier too.
__device__ inline Call continue_call(const Context& context, const RouteSummary& summary) {
  const uint64_t last_sequence_number = context.group.own->progress.last_sequence_number;
  return {summary.id, last_sequence_number, summary.most_tokens, !__syncthreads_or(has_failed(context))};
}

// Ends the call. Called by all threads of every block. The last block to finish resets the work counters, and advances
// the call number and the sequence numbers. Returns true only in that block, and only if the call has failed: the block
// can then poison the outputs while no other block is still writing them.
[[nodiscard]] __device__ inline bool close_call(const Context& context, const Call& call, bool traced,
                                                uint64_t sequence_numbers_used, Span span = kFirstSpan) {
  Progress& progress = context.group.own->progress;
  bool must_poison = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    if (detail::is_last_block(progress)) {
      progress.blocks_done = progress.producer_claims = progress.consumer_claims = progress.link_claims = 0;
      progress.calls = call.number;
      progress.last_sequence_number = call.last_sequence_number + sequence_numbers_used;
      must_poison = has_failed(context);
      if (traced) leave_record(context, span, must_poison);
    }
  }
  return __syncthreads_or(must_poison);
}

// Calls close_call for a dispatch or combine. It reserves one sequence number for each chunk that any rank's ring could
// carry, so that all ranks advance by the same amount.
[[nodiscard]] __device__ inline bool close_transfer(const Transfer& p, const Call& call, bool traced) {
  const uint64_t links = p.context.group.most_links();
  return close_call(p.context, call, traced, links * call.most_tokens * p.packet.chunks_per_row, kSecondSpan);
}

}  // namespace deep_ep
