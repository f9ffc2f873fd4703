#include "host/nodes.hpp"

#include <algorithm>
#include <stdexcept>

namespace deep_ep {

Nodes::Nodes(std::vector<int> node_of) : node_of_(std::move(node_of)) {
  if (ranks() < 1 || ranks() > kMaxRanks) throw std::out_of_range("too few or too many ranks");
  members_.resize(std::clamp(*std::max_element(node_of_.begin(), node_of_.end()) + 1, 1, kAcrossNodes ? kMaxNodes : 1));
  for (int rank = 0; rank < ranks(); ++rank) {
    std::vector<int>& members = members_.at(node_of_[rank]);
    seat_of_.push_back(members.size());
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

// Outsiders are dealt to a node's ranks in turn. Between nodes of one size a source's gateway therefore has the same
// seat as the source, which on most clusters means the same network rail.
int Nodes::gateway(int source, int node) const {
  if (node_of_.at(source) == node) return source;
  size_t turn = seat_of_[source];
  for (int other = 0; other < node_of_[source]; ++other) turn += other == node ? 0 : members_[other].size();
  return members_.at(node)[turn % members_[node].size()];
}

int Nodes::link(int source, int node) const {
  int earlier = 0;
  for (int other = 0; other < source; ++other) earlier += gateway(other, node) == gateway(source, node);
  return earlier;
}

Group Nodes::group(int rank, const std::vector<int>& pes, const std::vector<byte*>& windows) const {
  const int home = node_of_.at(rank), nodes = members_.size();
  const std::vector<int>& neighbours = members_[home];
  Group group{{seat_of_[rank], int(neighbours.size()), windows.at(rank)}};
  for (int neighbour : neighbours) group.peers.distances[seat_of_[neighbour]] = windows.at(neighbour) - windows[rank];
  if (!kAcrossNodes) return group;

  Directory& directory = group.directory;
  directory.rank = rank, directory.size = ranks();
  directory.node = home, directory.nodes = nodes;
  directory.own_link = link(rank, home), directory.most_links = most_links();
  std::copy(neighbours.begin(), neighbours.end(), directory.neighbour);
  for (int other = 0; other < ranks(); ++other) {
    directory.pe[other] = pes.at(other);
    directory.node_of[other] = node_of_[other];
    directory.seat_of[other] = seat_of_[other];
    directory.gateway_seat[other] = seat_of_[gateway(other, home)];
    if (gateway(other, home) != rank) continue;
    directory.link_of[other] = directory.links;
    directory.source[directory.links++] = other;
  }
  for (int node = 0; node < nodes; ++node) {
    directory.node_size[node] = members_[node].size();
    directory.most_seats = std::max(directory.most_seats, directory.node_size[node]);
    directory.gateway[node] = gateway(rank, node);
    directory.our_link_on[node] = link(rank, node);
  }
  return group;
}

}  // namespace deep_ep
