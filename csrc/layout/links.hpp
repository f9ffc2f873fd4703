// The parts of a window that only a group of several nodes has.
#pragma once

#include "layout/region.hpp"
#include "layout/route.hpp"
#include "transport/group.hpp"

namespace deep_ep {

// Packets on their way between nodes. Unit u of a source uses slot u mod slots, on itself and on all of its gateways.
//
//                in a dispatch                        in a combine
//   out(i, slot) i = 0: our packet, for all nodes     our node's sum for the source of link i
//   in(i, slot)  from the source of link i            the sum from node i
struct Links {
  // Enough in flight to keep a network card busy, however many links share it.
  static constexpr size_t bytes_per_link(int links) { return (size_t{32} << 20) / (links > 8 ? links : 8); }
  static constexpr size_t bytes(int links) { return 2 * links * bytes_per_link(links); }

  byte* base;
  Divisor slots;
  int stride;

  __host__ __device__ unsigned slot_of(unsigned chunk_index) const { return chunk_index % slots; }
  __host__ __device__ byte* out(int index, unsigned slot) const { return packet(2 * index, slot); }
  __host__ __device__ byte* in(int index, unsigned slot) const { return packet(2 * index + 1, slot); }

 private:
  __host__ __device__ byte* packet(int ring, unsigned slot) const {
    return base + size_t{ring * slots + slot} * stride;
  }
};

// It follows Control, and has pairs for the same reason.
struct LinkControl {
  using NodeBitmaps = uint32_t[kWarpSize][kBitmapWords];  // One source's, for each seat of a node.

  // The sources of small puts, by target.
  Handshake handshakes_out[2][kMaxRanks];
  CallHeader headers_out[kPhases][kMaxRanks];

  NodeBitmaps bitmaps_out[2][kMaxNodes];
  NodeBitmaps bitmaps_in[2][kMaxLinks];
  Flags bitmaps_landed[2];
  uint32_t entering[2][kMaxRanks][kBitmapWords];  // Each source's tokens that are entries on our node.
  Numbering rows, entries;                        // Too large for shared memory.

  // By link on a gateway, and by node on a source.
  Flags delivered[kMaxSlots];  // "My packet is in this slot."
  Flags released[kMaxSlots];   // "You may send to this slot."
};

__host__ __device__ inline LinkControl& link_control(const Group& group) {
  return *reinterpret_cast<LinkControl*>(&group.control() + 1);
}

}  // namespace deep_ep
