// The ranks of this node. Their windows are mapped into this process, so ordinary loads and stores reach them.
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

// Every rank here is a local rank: a number within the node.
struct Peers {
  int rank;
  int size;
  byte* window;                    // This rank's window.
  ptrdiff_t distances[kWarpSize];  // The bytes from `window` to each peer's window.

  __host__ __device__ RankSet everyone() const { return RankSet::first(size); }
  __host__ __device__ Control& control() const { return *reinterpret_cast<Control*>(window); }

  // Translates an address in this rank's window to the same place in the window of `peer`.
  template <class T>
  __host__ __device__ T* at(int peer, T* local) const {
    return reinterpret_cast<T*>(reinterpret_cast<byte*>(local) + distances[peer]);
  }
};

}  // namespace deep_ep
