// Where every rank of the group is, and how a token gets from one node to another.
//
// On each node one rank is a source's gateway: in normal mode all of that source's tokens enter the node through it,
// and their sums leave through it. On its own node a source is its own gateway. The sources that a rank serves so are
// its links, numbered in rank order.
#pragma once

#include "transport/mapped.hpp"

namespace deep_ep {

constexpr int kMaxNodes = kWarpSize;
constexpr int kMaxLinks = kWarpSize;

// Says which rank each lane of a wait stands for, so that a time-out can name it.
struct Roll {
  const uint8_t* ranks;  // Or null, for those of
  int band;

  __host__ __device__ int rank_at(int lane) const {
    return kAcrossNodes && ranks ? ranks[lane] : band * kWarpSize + lane;
  }
};

// The tables of a group that spans nodes. They travel in every kernel's parameter, so the core module has none.
struct Directory {
  template <int kLength>
  using Table = uint8_t[kAcrossNodes ? kLength : 1];

  int16_t rank, size;
  uint8_t node, nodes;
  uint8_t own_link, links;
  uint8_t most_links, most_seats;  // Of any rank, and any node.
  bool isolated;                   // Even our own node is to be reached through the network.

  Table<kMaxRanks> pe, node_of, seat_of;   // By rank. A seat is a number within a node.
  Table<kMaxRanks> gateway_seat, link_of;  // By source, on our node.
  Table<kMaxNodes> node_size, gateway, our_link_on;
  Table<kWarpSize> neighbour;  // By seat.
  Table<kMaxLinks> source;
};

struct Group {
  Peers peers;  // Our node, numbered by seat.
  Directory directory;

  __host__ __device__ int rank() const { return kAcrossNodes ? directory.rank : peers.rank; }
  __host__ __device__ int size() const { return kAcrossNodes ? directory.size : peers.size; }
  __host__ __device__ int largest_node() const { return kAcrossNodes ? directory.most_seats : peers.size; }
  __host__ __device__ int bands() const { return kAcrossNodes ? ceil_div(size(), kWarpSize) : 1; }
  __host__ __device__ int band_size(int band) const {
    const int rest = size() - band * kWarpSize;
    return kAcrossNodes && rest > kWarpSize ? kWarpSize : rest;
  }
  __host__ __device__ RankSet everyone_in(int band) const { return RankSet::first(band_size(band)); }
  __host__ __device__ int gateway_seat(int source) const {
    return kAcrossNodes ? directory.gateway_seat[source] : source;
  }

  __host__ __device__ bool is_mapped(int peer) const {
    return !kAcrossNodes || (directory.isolated ? peer == rank() : directory.node_of[peer] == directory.node);
  }
  // The place in a mapped rank's window that corresponds to `ours`.
  template <class T>
  __host__ __device__ T* at(int peer, T* ours) const {
    return peers.at(kAcrossNodes ? directory.seat_of[peer] : peer, ours);
  }
  __host__ __device__ Control& control() const { return peers.control(); }

  __host__ __device__ Roll neighbours() const { return {kAcrossNodes ? directory.neighbour : nullptr}; }
  __host__ __device__ Roll gateways() const { return {directory.gateway}; }
  __host__ __device__ Roll sources() const { return {directory.source}; }
};

}  // namespace deep_ep
