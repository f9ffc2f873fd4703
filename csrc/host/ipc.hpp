// The memory of the core module's windows: ordinary GPU memory, which the ranks of a node share through CUDA IPC.
#pragma once

#include <string>
#include <vector>

#include "host/cuda.hpp"
#include "layout/basics.hpp"

namespace deep_ep {

class SharedMemory {
 public:
  SharedMemory(int device, size_t bytes);

  // The IPC handle of this rank's memory, which every peer needs in order to connect.
  std::string handle() const;
  // Maps the peers' memory, given the handles of all ranks. Returns the address of each rank's memory in this process.
  std::vector<byte*> connect(int rank, const std::vector<std::string>& handles);

 private:
  int device_;
  Owned<void> memory_;
  std::vector<Owned<void>> mappings_;
};

}  // namespace deep_ep
