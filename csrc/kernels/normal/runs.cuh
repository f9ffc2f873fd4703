// What dispatch and combine share for sending runs of chunks across nodes (layout/links.hpp).
//
// Warps work on single chunks, and the one that finishes a run's last chunk sends the run, or answers it. A run ends
// with its span however short it is, and never waits for later tokens. Every wait is therefore still for something
// earlier in the order of (token, source). tests/nodes/link_model.py checks that under random schedules.
#pragma once

#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// A chunk's run to one node.
struct Run {
  unsigned place;  // The chunk's place in the link, if it is in the run.
  int length;      // The number of chunks in the run.
  bool has_chunk;

  // `tokens` is the node's mask around the chunk's token. No span reaches into a second mask, because a mask covers a
  // whole number of spans.
  __device__ static Run of(const Transfer& p, TokenMask tokens, unsigned chunk_index) {
    if (p.links.span() != 1) return within_span(tokens, chunk_index, p.links.span(), p.packet.chunks_per_row);
    const bool has_chunk = tokens.bits >> chunk_index / p.packet.chunks_per_row % TokenMask::kTokens & 1;
    return {chunk_index, has_chunk, has_chunk};
  }

  // For a chunk of one of this rank's own tokens. Lane n gets the run to node n.
  __device__ static Run of_lane(const Transfer& p, unsigned chunk_index) {
    return of(p, p.route.masks_around(chunk_index / p.packet.chunks_per_row)[lane()], chunk_index);
  }

 private:
  // All warps share one copy of this code, to save room in the instruction cache.
  __device__ __noinline__ static Run within_span(TokenMask tokens, unsigned chunk_index, unsigned span,
                                                 unsigned chunks_per_row) {
    const unsigned position = chunk_index & (span - 1), start = chunk_index - position;
    const uint64_t chunks = chunks_per_row == 1 ? tokens.bits >> start % TokenMask::kTokens
                                                : chunks_from(chunks_per_row, tokens, start, span);
    const auto count_through = [&](unsigned last) { return __popcll(chunks << (TokenMask::kTokens - 1 - last)); };
    return {start + count_through(position) - 1, count_through(span - 1), bool(chunks >> position & 1)};
  }

  // Turns a bit for each token into a bit for each of `count` chunks, from the chunk `start` on.
  __device__ static uint64_t chunks_from(unsigned chunks_per_row, TokenMask tokens, unsigned start, unsigned count) {
    uint64_t chunks = 0, tokens_left = tokens.bits >> start / chunks_per_row % TokenMask::kTokens;
#pragma unroll 1
    for (unsigned at = 0, rest = chunks_per_row - start % chunks_per_row; at < count;
         at += rest, rest = chunks_per_row, tokens_left >>= 1) {
      const uint64_t from_here = ~uint64_t{0} << at;
      chunks = tokens_left & 1 ? chunks | from_here : chunks & ~from_here;
    }
    return chunks;
  }
};

// The value of a link's flags for the span of a chunk index or a place.
__device__ inline uint64_t sequence_number_of_span(const Transfer& p, const Call& call, unsigned index) {
  return call.sequence_number(p.links.span_of(index));
}

namespace detail {

__device__ __noinline__ inline void acquire_once(const Group& group, Flags& acquired, RankSet lanes, uint64_t number) {
  if (lanes_where(lanes.has(lane()) && load_acquire(&acquired.from[lane()]) < number)) {
    acquire_puts(group);
    if (lanes.has(lane())) store_release_gpu(&acquired.from[lane()], number);
  }
  __syncwarp();  // Makes what each lane has acquired visible to the whole warp.
}

}  // namespace detail

// Calls acquire_puts for the runs in one slot whose `delivered` flags the warp has seen in `lanes`, unless another warp
// has done so since they came.
__device__ inline void acquire_runs(const Transfer& p, const Call& call, unsigned index, RankSet lanes) {
  const Group& group = p.context.group;
  if (!group.sees_puts_late()) return;
  detail::acquire_once(group, link_control(group).acquired[p.links.slot_of(index)], lanes,
                       sequence_number_of_span(p, call, index));
}

}  // namespace deep_ep
