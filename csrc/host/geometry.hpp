// Chooses the sizes of packets, rings, links and blocks for a normal-mode dispatch or combine.
//
// These are pure functions of the payload and the device's limits, so the geometry for any GPU can be tested without
// that GPU. All ranks must choose the same ring, so its shape never depends on `num_sms` or on the number of tokens,
// which may differ between ranks.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "host/device.hpp"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// What the sizes of the links depend on. It is the same on all ranks.
struct LinkShape {
  int most_links;
  bool has_runs;  // Whether a put may carry more than one chunk.
};

// The base addresses in `ring` and `links` are null. The launch fills them in.
struct Geometry {
  Packet packet;
  Ring ring;
  StageLayout stages;
  Links links;      // Across nodes only.
  WarpRoles roles;  // Combine only.
  int threads;
  int shared_bytes;
};

namespace detail {

constexpr int kStaticSharedBytes = 384;  // Reserved for the kernels' __shared__ variables.

// On a GPU with little shared memory, smaller chunks keep enough independent copies in flight.
inline Packet packet_for(const Payload& payload, const Limits& limits, bool trailer_on_every_chunk = false) {
  return Packet::of(payload, limits.shared_bytes >= 8 * kMaxChunkBytes ? kMaxChunkBytes : kMaxChunkBytes / 2,
                    trailer_on_every_chunk);
}

inline int stages_that_fit(const Packet& packet, int shared_bytes) {
  return StageLayout::how_many_fit(shared_bytes - kStaticSharedBytes, packet.stride());
}

// A longer ring absorbs more jitter between ranks, but helps only while it stays in L2. So of the `window_bytes` that
// the window has for it, the ring takes at most `cached_bytes`, but at least one slot.
inline Ring fit_ring(const Packet& packet, int parts, size_t window_bytes, size_t cached_bytes) {
  const size_t slot_bytes = size_t(parts) * packet.stride();
  if (window_bytes < slot_bytes) {
    throw std::length_error("the ring needs " + std::to_string(slot_bytes) + " bytes and has " +
                            std::to_string(window_bytes));
  }
  const size_t slots = std::clamp<size_t>(std::min(window_bytes, cached_bytes) / slot_bytes, 1, kMaxSlots);
  return {nullptr, Divisor(slots), parts, packet.stride()};
}

// Like the ring, a link is limited to a part of the L2 cache.
//
// A run should be large enough that a network card spends more time on its bytes than on its put, signal and answer.
// With more than about 8 nodes, most tokens of a span do not go to any one node, so the span grows with their number.
// It shrinks again if the link would have too few slots to keep some runs in flight while others are written and read.
inline Links fit_links(const Packet& packet, const LinkShape& shape, const Limits& limits) {
  constexpr size_t kRunBytes = 192 << 10, kNodesPerToken = 8, kMinSlots = 4;
  const size_t stride = packet.stride(), packets = std::min(Links::kRingBytes, limits.l2_bytes / 3) / stride;
  const size_t span_bytes = kRunBytes * std::max<size_t>(shape.most_links, kNodesPerToken) / kNodesPerToken;
  const size_t most = std::min<size_t>(shape.has_runs ? TokenMask::kTokens : 1, packets / kMinSlots);
  int shift = 0;
  while (stride << shift < span_bytes && size_t{2} << shift <= most) ++shift;
  const size_t slots = std::clamp<size_t>(packets >> shift, 1, kMaxSlots >> shift);
  return {nullptr, Divisor(slots), Divisor(slots << shift), shift, packet.stride()};
}

}  // namespace detail

inline Geometry dispatch_geometry(const Payload& payload, RowForm form, const LinkShape& link_shape, int blocks,
                                  size_t window_bytes, const Limits& limits) {
  constexpr int kNetworkWarps = 112;  // The number to aim for over all blocks.
  Geometry geometry{detail::packet_for(payload, limits, form != RowForm::kCompact)};
  const Packet& packet = geometry.packet;
  // The ring gets only a small part of L2, because SMs all over the GPU read each slot, and a partitioned L2 keeps a
  // copy in each partition. Across nodes it gets more, because it carries the tokens of several sources.
  geometry.ring = detail::fit_ring(packet, 1, window_bytes, limits.l2_bytes / (kAcrossNodes ? 3 : 6));
  geometry.links = detail::fit_links(packet, link_shape, limits);
  // The signal warp and the network warps have no stage. A network warp that finds no free slot only polls, so the more
  // blocks there are, the fewer such warps each one has.
  const int other_warps = 1 + (kAcrossNodes ? std::clamp(kNetworkWarps / blocks, 4, 12) : 0);
  geometry.stages = {
      std::min(detail::stages_that_fit(packet, limits.shared_bytes), DispatchParams::kMaxWarps - other_warps),
      packet.stride()};
  geometry.threads = (geometry.stages.count + other_warps) * kWarpSize;
  geometry.shared_bytes = geometry.stages.bytes();
  return geometry;
}

inline Geometry combine_geometry(const Payload& payload, int parts, const LinkShape& link_shape, size_t window_bytes,
                                 const Limits& limits) {
  constexpr int kMinDepth = 3, kMaxDepth = 8;
  Geometry geometry{detail::packet_for(payload, limits)};
  const Packet& packet = geometry.packet;
  geometry.ring = detail::fit_ring(packet, std::max(parts, 1), window_bytes, limits.l2_bytes / 2);
  geometry.links = detail::fit_links(packet, link_shape, limits);

  // The sum queues lie behind the stages in shared memory.
  constexpr int kAllSumQueueBytes = WarpRoles::kMaxWarpGroups * WarpRoles::kSumQueueBytes;
  const int stages = detail::stages_that_fit(packet, limits.shared_bytes - kAllSumQueueBytes);
  // The producers and the warp groups read about the same number of bytes, so each side gets half of the stages. A
  // loader works through a token's terms one at a time, so several warp groups with short pipelines are faster than one
  // with a long pipeline, as long as enough warps are left to be producers.
  WarpRoles& roles = geometry.roles;
  roles.reducers = ceil_div(packet.chunk_bytes, WarpRoles::kVectorsPerReducer * kWarpSize * kVectorBytes);
  roles.warp_groups =
      std::clamp(std::min(WarpRoles::kMaxWarpsInGroups / roles.warps_per_group(), stages / 2 / kMinDepth), 1,
                 WarpRoles::kMaxWarpGroups);
  const auto depth_with = [&](int count) { return std::min(count / roles.warp_groups, kMaxDepth); };
  roles.producers = std::min(stages - roles.warp_groups * depth_with(stages / 2),
                             WarpRoles::kMaxWarps - 1 - roles.warp_groups * roles.warps_per_group());
  roles.depth = depth_with(stages - roles.producers);  // The pipelines also get the stages that no warp is left for.
  geometry.stages = {roles.stages(), packet.stride()};
  geometry.threads = roles.warps() * kWarpSize;
  geometry.shared_bytes = geometry.stages.bytes() + kAllSumQueueBytes;
  return geometry;
}

}  // namespace deep_ep
