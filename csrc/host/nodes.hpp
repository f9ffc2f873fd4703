// Records which ranks share a node, and assigns each source its gateways (transport/group.hpp). Nodes may differ in
// size, and the ranks of a node need not be consecutive.
#pragma once

#include <vector>

#include "transport/group.hpp"

namespace deep_ep {

class Nodes {
 public:
  // `node_of` gives each rank's node. Nodes are numbered from 0 without gaps.
  explicit Nodes(std::vector<int> node_of);

  int ranks() const { return node_of_.size(); }
  // The most links that any rank has.
  int most_links() const;
  // The rank through which the tokens of `source` enter `node`.
  int gateway(int source, int node) const;

  // Builds the Group for the kernels of `rank`. Both vectors are indexed by rank: `pes` holds the NVSHMEM PEs, and
  // `windows` the addresses of the windows, of which only those on the same node are used.
  Group group(int rank, const std::vector<int>& pes, const std::vector<byte*>& windows) const;

 private:
  // The number of the link that `source` has on its gateway on `node`.
  int link(int source, int node) const;

  std::vector<int> node_of_, local_rank_of_;
  std::vector<std::vector<int>> members_;  // The ranks of each node, in ascending order.
};

}  // namespace deep_ep
