// The core module's windows: ordinary GPU memory, which the ranks of a node map into each other through CUDA IPC.
#pragma once

#include <string>
#include <vector>

#include "host/cuda.hpp"
#include "layout/basics.hpp"

namespace deep_ep {

class SharedMemory {
 public:
  SharedMemory(int device, size_t bytes);

  // Each rank passes its handle() to all, and then connects. That gives the address of every rank's memory.
  std::string handle() const;
  std::vector<byte*> connect(int rank, const std::vector<std::string>& handles);

 private:
  int device_;
  Owned<void> memory_;
  std::vector<Owned<void>> mappings_;
};

}  // namespace deep_ep
