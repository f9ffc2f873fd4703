// Where every rank of the group is, and how a token gets from one node to another.
//
// On each node, one rank is a source's gateway. In normal mode all of that source's tokens enter the node through the
// gateway, and their sums leave through it. On its own node a source is its own gateway. A gateway has one link for
// each source that it serves, itself included, and numbers its links in rank order.
#pragma once

#include "layout/own_state.hpp"
#include "transport/mapped.hpp"

namespace deep_ep {

constexpr int kMaxNodes = kWarpSize;
constexpr int kMaxLinks = kWarpSize;

// Says which rank each lane of a wait stands for, so that a time-out can name the rank.
struct LaneRanks {
  const uint8_t* ranks;  // The rank of each lane, or null.
  int rank_block;        // If `ranks` is null, the lanes stand for the ranks of this rank block.

  __host__ __device__ int rank_at(int lane) const {
    return kAcrossNodes && ranks ? ranks[lane] : rank_block * kWarpSize + lane;
  }
};

// This rank's view of a group that spans nodes. Nodes::group fills it in. It is part of every kernel's parameter, so
// the core module, which does not need the tables, shrinks each to one element.
struct Topology {
  template <int kLength>
  using Table = uint8_t[kAcrossNodes ? kLength : 1];

  int16_t rank, size;                    // This rank, and the number of ranks in the group.
  uint8_t node, nodes;                   // This rank's node, and the number of nodes.
  uint8_t own_link, links;               // The link whose source is this rank itself, and the number of its links.
  uint8_t most_links, most_local_ranks;  // The most links of any rank, and the most ranks of any node.
  bool isolated;                         // Whether even the other ranks of this node are reached through the network.
  bool sees_puts_late;                   // Whether a kernel on this GPU may see a put's signal before its bytes.
  // Whether NVSHMEM reaches all ranks with ordinary stores, as between virtual nodes or over multi-node NVLink. The
  // warp that makes a put then copies its bytes, so many small puts are faster than a large one.
  bool puts_are_copies;

  // By rank: its NVSHMEM PE, its node, and its local rank (its number within that node).
  Table<kMaxRanks> pe, node_of, local_rank_of;
  // By source: the local rank of its gateway on this node and, if that gateway is this rank, its link.
  Table<kMaxRanks> gateway_local_rank, link_of;
  // By node: its number of ranks, this rank's gateway there, and this rank's link on that gateway.
  Table<kMaxNodes> node_size, gateway, our_link_on;
  // By local rank on this node: the rank in the group.
  Table<kWarpSize> neighbour;
  // By link of this rank: the source that it serves.
  Table<kMaxLinks> source;
};

// All ranks of a buffer, as this rank sees them. On one node a rank and its local rank are the same.
struct Group {
  Peers peers;  // The ranks of this node, by local rank.
  Topology topology;
  OwnState* own;

  __host__ __device__ int rank() const { return kAcrossNodes ? topology.rank : peers.rank; }
  __host__ __device__ int size() const { return kAcrossNodes ? topology.size : peers.size; }
  __host__ __device__ int largest_node() const { return kAcrossNodes ? topology.most_local_ranks : peers.size; }
  __host__ __device__ int most_links() const { return kAcrossNodes ? topology.most_links : 1; }
  __host__ __device__ int rank_blocks() const { return kAcrossNodes ? ceil_div(size(), kWarpSize) : 1; }
  __host__ __device__ int rank_block_size(int rank_block) const {
    const int rest = size() - rank_block * kWarpSize;
    return kAcrossNodes && rest > kWarpSize ? kWarpSize : rest;
  }
  __host__ __device__ RankSet everyone_in(int rank_block) const { return RankSet::first(rank_block_size(rank_block)); }
  __host__ __device__ int gateway_local_rank(int source) const {
    return kAcrossNodes ? topology.gateway_local_rank[source] : source;
  }

  __host__ __device__ bool sees_puts_late() const { return kAcrossNodes && topology.sees_puts_late; }

  // Whether `peer` is reached with ordinary loads and stores, rather than through the network.
  __host__ __device__ bool is_mapped(int peer) const {
    return !kAcrossNodes || (topology.isolated ? peer == rank() : topology.node_of[peer] == topology.node);
  }
  // Translates an address in this rank's window to the same place in the window of `peer`, which must be mapped.
  template <class T>
  __host__ __device__ T* at(int peer, T* local) const {
    return peers.at(kAcrossNodes ? topology.local_rank_of[peer] : peer, local);
  }
  __host__ __device__ Control& control() const { return peers.control(); }

  // For waits on flags that are indexed by local rank, by node and by link, respectively.
  __host__ __device__ LaneRanks neighbours() const { return {kAcrossNodes ? topology.neighbour : nullptr}; }
  __host__ __device__ LaneRanks gateways() const { return {topology.gateway}; }
  __host__ __device__ LaneRanks sources() const { return {topology.source}; }
};

}  // namespace deep_ep
