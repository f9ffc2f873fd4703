// The memory of the core module's windows if the GPUs cannot reach each other's: host memory that all ranks map and
// pin.
#pragma once

#include <vector>

#include "host/cuda.hpp"
#include "layout/basics.hpp"

namespace deep_ep {

class PinnedWindows {
 public:
  PinnedWindows(int device, size_t bytes) : device_(device), bytes_(bytes) {}

  // Maps and pins the window in this open file, and returns the address at which the GPU finds it.
  byte* add(int file);

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* memory) const;
  };

  int device_;
  size_t bytes_;
  // Members are destroyed in reverse order, so each window is unpinned before it is unmapped.
  std::vector<std::unique_ptr<void, Unmap>> mappings_;
  std::vector<Owned<void>> pins_;
};

}  // namespace deep_ep
