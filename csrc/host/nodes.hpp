// Which ranks share a node, and who is whose gateway. Nodes may differ in size, and their ranks need not be adjacent.
#pragma once

#include <vector>

#include "transport/group.hpp"

namespace deep_ep {

class Nodes {
 public:
  // Each rank's node, numbered from 0 without gaps.
  explicit Nodes(std::vector<int> node_of);

  int ranks() const { return node_of_.size(); }
  int most_links() const;
  int gateway(int source, int node) const;

  // What `rank` needs to know. `pes` has each rank's number in NVSHMEM, and `windows` the address of each neighbour's.
  Group group(int rank, const std::vector<int>& pes, const std::vector<byte*>& windows) const;

 private:
  int link(int source, int node) const;

  std::vector<int> node_of_, local_rank_of_;
  std::vector<std::vector<int>> members_;
};

}  // namespace deep_ep
