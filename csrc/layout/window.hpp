// The layout of a window, which is the one allocation that a rank shares with its peers. All windows of a group have
// the same layout, so an address in this rank's window also identifies the same place in a peer's.
//
//   one node:      | Control |               ring: num_nvl_bytes | region: num_rdma_bytes |
//   across nodes:  | Control | LinkControl | ring                | region                 | Links | staging areas |
//
// Normal mode moves rows through the ring (ring.hpp) and the links (links.hpp). Low-latency mode uses the region and
// the staging areas (region.hpp).
#pragma once

#include "layout/links.hpp"

namespace deep_ep {

struct WindowLayout {
  // A window is a whole number of pages. A smaller allocation may share its page with others, and CUDA IPC would expose
  // all of that page.
  static constexpr size_t kPageBytes = 2 << 20;
  static constexpr size_t kAlignment = 4096;

  size_t ring_bytes, region_bytes, link_bytes, staging_bytes;

  static WindowLayout of(size_t nvl_bytes, size_t rdma_bytes, bool low_latency, int ranks, int most_links) {
    if (!kAcrossNodes) return {nvl_bytes, rdma_bytes, 0, 0};
    const size_t region_bytes = Region::bytes(rdma_bytes, ranks);
    const bool has_staging = low_latency && rdma_bytes > LowLatencyState::kHintedBytes;
    return {nvl_bytes, region_bytes, nvl_bytes ? Links::bytes(most_links) : 0,
            has_staging ? Region::staging_bytes(region_bytes, ranks) : 0};
  }

  static constexpr size_t ring_offset() {
    return round_up(sizeof(Control) + (kAcrossNodes ? sizeof(LinkControl) : 0), kAlignment);
  }
  size_t region_offset() const { return round_up(ring_offset() + ring_bytes, kAlignment); }
  size_t links_offset() const { return round_up(region_offset() + region_bytes, kAlignment); }
  size_t staging_offset() const { return round_up(links_offset() + link_bytes, kAlignment); }
  size_t bytes() const { return round_up(staging_offset() + staging_bytes, kPageBytes); }
};

}  // namespace deep_ep
