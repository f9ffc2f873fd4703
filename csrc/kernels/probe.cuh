// probe_kernel, which tests that the ranks of a node really reach each other's windows. Behind an IOMMU or PCIe access
// control, mapping a peer's memory can succeed although writes to it are dropped.
#pragma once

#include "device/memory.cuh"
#include "host/kernels.hpp"

namespace deep_ep {

// Launched twice as one block of kBitmapWords threads. The first launch writes this rank's pattern into every window.
// The second looks for each peer's pattern, both in this rank's window and in the peer's own. It borrows a buffer for
// bitmaps, which no call has used yet.
__global__ void probe_kernel(const __grid_constant__ ProbeParams p) {
  const Peers& peers = p.context.group.peers;
  const auto word_of = [&](int rank) { return &peers.control().bitmap[0][rank][threadIdx.x]; };
  const auto pattern_of = [](int rank) { return 0xa5000000u | rank << 16 | threadIdx.x; };
  RankSet failed{};
  for (int peer = 0; peer < peers.size; ++peer) {
    if (!p.checks) {
      store_relaxed(peers.at(peer, word_of(peers.rank)), pattern_of(peers.rank));
    } else if (__syncthreads_or(load_relaxed(word_of(peer)) != pattern_of(peer) ||
                                load_relaxed(peers.at(peer, word_of(peer))) != pattern_of(peer))) {
      failed = failed.with(peer);
    }
  }
  if (threadIdx.x == 0) p.context.status->failed_probes = failed;
}

}  // namespace deep_ep
