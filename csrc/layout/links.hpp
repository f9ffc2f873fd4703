// The parts of a window that exist only when the group spans several nodes. transport/group.hpp explains gateways and
// links.
#pragma once

#include "layout/region.hpp"
#include "layout/route.hpp"
#include "transport/group.hpp"

namespace deep_ep {

// The buffers for packets that cross the network in normal mode. Each link has an outgoing and an incoming ring of
// slots. A source's chunk with index c uses slot c mod slots, both on the source and on all of its gateways.
//
//                  in a dispatch                                    in a combine
//   out(i, slot)   i = 0 only: this rank's packet, for all nodes    this node's sum for the source of link i
//   in(i, slot)    the packet from the source of link i             the sum from node i for this rank's token
struct Links {
  // The size of each of a link's two rings. It allows enough bytes in flight to keep a network card busy, however many
  // links share the card.
  static constexpr size_t bytes_per_link(int links) { return (size_t{32} << 20) / (links > 8 ? links : 8); }
  static constexpr size_t bytes(int links) { return 2 * links * bytes_per_link(links); }

  byte* base;  // In this rank's window.
  Divisor slots;
  int stride;  // The bytes from one slot to the next.

  __host__ __device__ unsigned slot_of(unsigned chunk_index) const { return chunk_index % slots; }
  __host__ __device__ byte* out(int index, unsigned slot) const { return packet(2 * index, slot); }
  __host__ __device__ byte* in(int index, unsigned slot) const { return packet(2 * index + 1, slot); }

 private:
  __host__ __device__ byte* packet(int ring, unsigned slot) const {
    return base + size_t{ring * slots + slot} * stride;
  }
};

// The control block for the network, which directly follows Control in the window. As in Control, an array of two is
// indexed by the parity of the call or round, because a rank can be one ahead of its peers.
struct LinkControl {
  using NodeBitmaps = uint32_t[kWarpSize][kBitmapWords];  // One source's bitmaps for a node, by local rank.

  // A put can only read from the symmetric heap, so handshakes and low-latency call headers are first written here. The
  // last index is the target rank.
  Handshake handshakes_out[2][kMaxRanks];
  CallHeader headers_out[kPhases][kMaxRanks];

  // One round of the bitmap exchange that makes a route (kernels/normal/bitmaps.cuh).
  NodeBitmaps bitmaps_out[2][kMaxNodes];          // By node: what this rank puts to its gateway there.
  NodeBitmaps bitmaps_in[2][kMaxLinks];           // By link: what this rank receives as a gateway.
  Flags bitmaps_landed[2];                        // By link: the signals of the puts into `bitmaps_in`.
  uint32_t entering[2][kMaxRanks][kBitmapWords];  // By source: which of its tokens are entries on this node.
  // The place kernel's numberings of Control::bitmap and of `entering`. They are too large for shared memory.
  Numbering rows, entries;

  // Flow control for the links, by slot. A gateway indexes the flags by link, and a source indexes them by node. A
  // value is a chunk's sequence number.
  //
  //                in a dispatch                                in a combine
  //   delivered    on the gateway: the packet is in the slot    on the source: the node's sum is in the slot
  //   released     on the source: the gateway has read it       on the gateway: a credit to send the chunk's sum
  Flags delivered[kMaxSlots];
  Flags released[kMaxSlots];
};

__host__ __device__ inline LinkControl& link_control(const Group& group) {
  return *reinterpret_cast<LinkControl*>(&group.control() + 1);
}

}  // namespace deep_ep
