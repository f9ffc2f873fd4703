// The parts of a window that exist only when the group spans several nodes. transport/group.hpp explains gateways and
// links.
#pragma once

#include "layout/region.hpp"
#include "layout/route.hpp"
#include "transport/group.hpp"

namespace deep_ep {

// The buffers for packets that cross the network in normal mode.
//
// A source's chunks are cut into spans of consecutive chunks. The chunks of a span that go to one node are a run. A run
// lies packed in one slot, crosses in one put, and is answered by one `released` flag. Each link has an outgoing and an
// incoming ring of slots, and span s uses slot s mod slots, both on the source and on all of its gateways.
//
//             in a dispatch                          in a combine
//   out(i)    this rank's packets for node i         this node's sums for the source of link i
//   in(i)     the packets from the source of link i  the sums from node i for this rank's tokens
//
// A packet's place is the index of its span's first chunk, plus its position in its run.
struct Links {
  // The size of each of a link's two rings.
  static constexpr size_t kRingBytes = 4 << 20;
  static constexpr size_t bytes(int links) { return 2 * links * kRingBytes; }

  byte* base;  // In this rank's window.
  Divisor slots;
  Divisor packets;  // The room in each ring: slots x span().
  int span_shift;
  int stride;  // The bytes from one packet to the next.

  // The chunks in a span. It is a power of two, and at most TokenMask::kTokens.
  __host__ __device__ unsigned span() const { return 1u << span_shift; }
  // `index` is a chunk index or a place.
  __host__ __device__ unsigned span_of(unsigned index) const { return index >> span_shift; }
  __host__ __device__ unsigned start_of(unsigned index) const { return span_of(index) << span_shift; }
  __host__ __device__ unsigned slot_of(unsigned index) const { return span_of(index) % slots; }
  __host__ __device__ byte* out(int index, unsigned place) const { return packet(out_ring(index), place); }
  __host__ __device__ byte* in(int index, unsigned place) const { return packet(in_ring(index), place); }

  __host__ __device__ static int out_ring(int index) { return 2 * index; }
  __host__ __device__ static int in_ring(int index) { return 2 * index + 1; }
  __host__ __device__ byte* packet(int ring, unsigned place) const {
    return base + size_t{ring * packets + place % packets} * stride;
  }
};

// The control block for the network, which directly follows Control in the window. As in Control, an array of two is
// indexed by the parity of the call or round, because a rank can be one ahead of its peers.
struct LinkControl {
  using NodeBitmaps = uint32_t[kWarpSize][kBitmapWords];  // One source's bitmaps for a node, by local rank.

  // A put can only read from the window, so handshakes and low-latency call headers are first written here. The last
  // index is the target rank.
  Handshake handshakes_out[2][kMaxRanks];
  CallHeader headers_out[kPhases][kMaxRanks];

  // One round of the bitmap exchange that makes a route (kernels/normal/bitmaps.cuh).
  NodeBitmaps bitmaps_out[2][kMaxNodes];          // By node: what this rank puts to its gateway there.
  NodeBitmaps bitmaps_in[2][kMaxLinks];           // By link: what this rank receives as a gateway.
  Flags bitmaps_landed[2];                        // By link: the signals of the puts into `bitmaps_in`.
  uint32_t entering[2][kMaxRanks][kBitmapWords];  // By source: which of its tokens are entries on this node.
  // The route kernel's numberings of Control::bitmap and of `entering`. They are too large for shared memory.
  Numbering rows, entries;

  // Flow control for the links, by slot. A gateway indexes the flags by link, and a source indexes them by node. A
  // value is a span's sequence number.
  //
  //                in a dispatch                                in a combine
  //   delivered    on the gateway: the run is in the slot       on the source: the node's sums are in the slot
  //   released     on the source: the gateway has read it       on the gateway: a credit to send the span's sums
  Flags delivered[kMaxSlots];
  Flags released[kMaxSlots];
  Flags acquired[kMaxSlots];  // The last value of `delivered` after which some warp has called acquire_puts.

  // Counters that find the warp that finishes a run (kernels/normal/runs.cuh), by slot and link. They are 0 between
  // runs.
  uint32_t written[kMaxSlots][kMaxLinks], read[kMaxSlots][kMaxLinks];
  // The same for the packs of a low-latency send, by target (kernels/low_latency/packs.cuh).
  uint32_t packed[kMaxRanks];
};

__host__ __device__ inline LinkControl& link_control(const Group& group) {
  return *reinterpret_cast<LinkControl*>(&group.control() + 1);
}

}  // namespace deep_ep
