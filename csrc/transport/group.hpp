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
struct LaneRanks {
  const uint8_t* ranks;  // Or null, for those of
  int rank_block;

  __host__ __device__ int rank_at(int lane) const {
    return kAcrossNodes && ranks ? ranks[lane] : rank_block * kWarpSize + lane;
  }
};

// The tables of a group that spans nodes. They travel in every kernel's parameter, so the core module has none.
struct Topology {
  template <int kLength>
  using Table = uint8_t[kAcrossNodes ? kLength : 1];

  int16_t rank, size;
  uint8_t node, nodes;
  uint8_t own_link, links;
  uint8_t most_links, most_local_ranks;  // Of any rank, and any node.
  bool isolated;                         // Even our own node is to be reached through the network.

  Table<kMaxRanks> pe, node_of, local_rank_of;   // By rank. A seat is a number within a node.
  Table<kMaxRanks> gateway_local_rank, link_of;  // By source, on our node.
  Table<kMaxNodes> node_size, gateway, our_link_on;
  Table<kWarpSize> neighbour;  // By seat.
  Table<kMaxLinks> source;
};

struct Group {
  Peers peers;  // Our node, numbered by seat.
  Topology topology;

  __host__ __device__ int rank() const { return kAcrossNodes ? topology.rank : peers.rank; }
  __host__ __device__ int size() const { return kAcrossNodes ? topology.size : peers.size; }
  __host__ __device__ int largest_node() const { return kAcrossNodes ? topology.most_local_ranks : peers.size; }
  __host__ __device__ int rank_blocks() const { return kAcrossNodes ? ceil_div(size(), kWarpSize) : 1; }
  __host__ __device__ int rank_block_size(int rank_block) const {
    const int rest = size() - rank_block * kWarpSize;
    return kAcrossNodes && rest > kWarpSize ? kWarpSize : rest;
  }
  __host__ __device__ RankSet everyone_in(int rank_block) const { return RankSet::first(rank_block_size(rank_block)); }
  __host__ __device__ int gateway_local_rank(int source) const {
    return kAcrossNodes ? topology.gateway_local_rank[source] : source;
  }

  __host__ __device__ bool is_mapped(int peer) const {
    return !kAcrossNodes || (topology.isolated ? peer == rank() : topology.node_of[peer] == topology.node);
  }
  // The place in a mapped rank's window that corresponds to `ours`.
  template <class T>
  __host__ __device__ T* at(int peer, T* ours) const {
    return peers.at(kAcrossNodes ? topology.local_rank_of[peer] : peer, ours);
  }
  __host__ __device__ Control& control() const { return peers.control(); }

  __host__ __device__ LaneRanks neighbours() const { return {kAcrossNodes ? topology.neighbour : nullptr}; }
  __host__ __device__ LaneRanks gateways() const { return {topology.gateway}; }
  __host__ __device__ LaneRanks sources() const { return {topology.source}; }
};

}  // namespace deep_ep
