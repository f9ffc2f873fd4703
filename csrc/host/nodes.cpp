#include "host/nodes.hpp"

#include <algorithm>
#include <stdexcept>

namespace deep_ep {

Nodes::Nodes(std::vector<int> node_of) : node_of_(std::move(node_of)) {
  if (ranks() < 1 || ranks() > kMaxRanks) throw std::out_of_range("too few or too many ranks");
  members_.resize(std::clamp(*std::max_element(node_of_.begin(), node_of_.end()) + 1, 1, kAcrossNodes ? kMaxNodes : 1));
  for (int rank = 0; rank < ranks(); ++rank) {
    std::vector<int>& members = members_.at(node_of_[rank]);
    local_rank_of_.push_back(members.size());
    members.push_back(rank);
  }
  for (const std::vector<int>& members : members_) {
    if (members.size() > kWarpSize || members.size() * kMaxLinks < node_of_.size()) {
      throw std::out_of_range("a node has too few or too many ranks");
    }
  }
}

int Nodes::most_links() const {
  int most = 1;
  for (const std::vector<int>& members : members_) most = std::max(most, ceil_div<int>(ranks(), members.size()));
  return most;
}

// The ranks of other nodes are assigned to a node's ranks round-robin. If all nodes have the same size, a gateway
// therefore has the same local rank as its source, which on most clusters puts both on the same network rail.
int Nodes::gateway(int source, int node) const {
  if (node_of_.at(source) == node) return source;
  size_t position = local_rank_of_[source];
  for (int other = 0; other < node_of_[source]; ++other) position += other == node ? 0 : members_[other].size();
  return members_.at(node)[position % members_[node].size()];
}

int Nodes::link(int source, int node) const {
  int earlier = 0;
  for (int other = 0; other < source; ++other) earlier += gateway(other, node) == gateway(source, node);
  return earlier;
}

Group Nodes::group(int rank, const std::vector<int>& pes, const std::vector<byte*>& windows) const {
  const int own_node = node_of_.at(rank), nodes = members_.size();
  const std::vector<int>& neighbours = members_[own_node];
  Group group{{local_rank_of_[rank], int(neighbours.size()), windows.at(rank)}};
  for (int neighbour : neighbours)
    group.peers.distances[local_rank_of_[neighbour]] = windows.at(neighbour) - windows[rank];
  if (!kAcrossNodes) return group;

  Topology& topology = group.topology;
  topology.rank = rank, topology.size = ranks();
  topology.node = own_node, topology.nodes = nodes;
  topology.own_link = link(rank, own_node), topology.most_links = most_links();
  std::copy(neighbours.begin(), neighbours.end(), topology.neighbour);
  for (int other = 0; other < ranks(); ++other) {
    topology.pe[other] = pes.at(other);
    topology.node_of[other] = node_of_[other];
    topology.local_rank_of[other] = local_rank_of_[other];
    topology.gateway_local_rank[other] = local_rank_of_[gateway(other, own_node)];
    if (gateway(other, own_node) != rank) continue;
    topology.link_of[other] = topology.links;
    topology.source[topology.links++] = other;
  }
  for (int node = 0; node < nodes; ++node) {
    topology.node_size[node] = members_[node].size();
    topology.most_local_ranks = std::max(topology.most_local_ranks, topology.node_size[node]);
    topology.gateway[node] = gateway(rank, node);
    topology.our_link_on[node] = link(rank, node);
  }
  return group;
}

}  // namespace deep_ep
