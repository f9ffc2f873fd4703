// The shapes of rings and blocks, as pure functions of the payload and the device's limits, so that any GPU's can be
// tested anywhere. A ring's shape never depends on `num_sms` or the number of tokens, which may differ between ranks.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "host/device.hpp"
#include "kernels/normal/params.hpp"

namespace deep_ep {

struct Geometry {
  Packet packet;
  Ring ring;
  StageLayout stages;
  Crew crew;  // Combine only.
  int threads;
};

namespace detail {

constexpr int kStaticSharedBytes = 384;  // Kept back for the kernels' own variables.

// Where shared memory is scarce, smaller pieces keep enough independent copies in flight.
inline Packet cut(const Payload& payload, const Limits& limits) {
  return Packet::of(payload, limits.shared_bytes >= 8 * kMaxPieceBytes ? kMaxPieceBytes : kMaxPieceBytes / 2);
}

inline int stages_that_fit(const Packet& packet, const Limits& limits) {
  return StageLayout::how_many_fit(limits.shared_bytes - kStaticSharedBytes, packet.stride());
}

// A longer ring rides out more jitter between ranks, but only while it stays in L2.
inline Ring fit_ring(const Packet& packet, int parts, size_t window_bytes, size_t cached_bytes) {
  const size_t slot_bytes = size_t(parts) * packet.stride();
  if (window_bytes < slot_bytes) {
    throw std::length_error("the ring needs " + std::to_string(slot_bytes) + " bytes and has " +
                            std::to_string(window_bytes));
  }
  const size_t slots = std::clamp<size_t>(std::min(window_bytes, cached_bytes) / slot_bytes, 1, kMaxSlots);
  return {nullptr, Divisor(slots), parts, packet.stride()};
}

}  // namespace detail

inline Geometry dispatch_geometry(const Payload& payload, size_t window_bytes, const Limits& limits) {
  Geometry geometry{detail::cut(payload, limits)};
  const Packet& packet = geometry.packet;
  // Each slot is read from all over the GPU, and a partitioned L2 keeps a copy on each side.
  geometry.ring = detail::fit_ring(packet, 1, window_bytes, limits.l2_bytes / 6);
  geometry.stages = {std::min(detail::stages_that_fit(packet, limits), DispatchParams::kMaxWarps - 1), packet.stride()};
  geometry.threads = (geometry.stages.count + 1) * kWarpSize;
  return geometry;
}

inline Geometry combine_geometry(const Payload& payload, int ranks, size_t window_bytes, const Limits& limits) {
  constexpr int kMinDepth = 3, kMaxDepth = 8, kMaxTeams = 4;
  Geometry geometry{detail::cut(payload, limits)};
  const Packet& packet = geometry.packet;
  geometry.ring = detail::fit_ring(packet, std::max(ranks - 1, 1), window_bytes, limits.l2_bytes / 2);

  // Sending and summing read about as many bytes, so each side gets half of the stages. A gatherer works through a
  // token's terms one by one, so several shallow teams beat one deep team, as long as enough warps are left to send.
  const int stages = detail::stages_that_fit(packet, limits);
  Crew& crew = geometry.crew;
  crew.summers = ceil_div(packet.piece_bytes, Crew::kVectorsPerSummer * kWarpSize * kVectorBytes);
  crew.teams = std::clamp(std::min(Crew::kMaxWarps * 2 / 3 / crew.team_size(), stages / 2 / kMinDepth), 1, kMaxTeams);
  crew.depth = std::min(stages / 2 / crew.teams, kMaxDepth);
  crew.senders = std::min(stages - crew.teams * crew.depth, Crew::kMaxWarps - 1 - crew.teams * crew.team_size());
  geometry.stages = {crew.stages(), packet.stride()};
  geometry.threads = crew.warps() * kWarpSize;
  return geometry;
}

}  // namespace deep_ep
