// The bitmap exchange of route_kernel, from which every rank learns which tokens it receives from each source. A source
// sends each destination a bitmap with one bit for each of its tokens, in rounds of Numbering::kTokens tokens.
//
// The bitmap buffers come in pairs, indexed by the parity of the round, and need no acknowledgement. A rank finishes a
// round only when it has the bitmaps of all sources, and each source sends them only after it has finished the previous
// round. So the previous round's buffers have been read by then, and the next round may overwrite them.
#pragma once

#include "kernels/normal/handshake.cuh"

namespace deep_ep {

// Returns the index of the token that this lane handles in one word of a round's bitmap.
__device__ inline int64_t token_of(int round, int word) {
  return int64_t{round} * Numbering::kTokens + word * kWarpSize + lane();
}

// Runs one round of the exchange. Afterwards Control::bitmap holds this rank's bitmap from every source.
// Called by the whole block. Returns false on failure.
template <class Routing>
[[nodiscard]] __device__ bool exchange_bitmaps(const RouteParams& p, const Call& call, int round) {
  if (round == 0 && Routing::kFirstBitmapsComeWithCounts) return true;
  if (!Routing::send_bitmaps(p, call, round)) return false;
  __syncthreads();

  bool ok = true;
  if (const Peers& peers = p.context.group.peers; warp() == 0) {
    release_writes();  // A peer that sees the flag must also see the bitmaps that this block wrote.
    signal(peers, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
    ok = wait(p.context, peers.control().bitmap_sent, peers.everyone(), call.sequence_number(round));
  }
  return __syncthreads_and(ok);
}

}  // namespace deep_ep
