// The ranks of our node. Their windows are mapped into this process, so that ordinary loads and stores reach them.
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

struct Peers {
  int rank;
  int size;
  byte* window;                    // Our own.
  ptrdiff_t distances[kWarpSize];  // From there to each of theirs.

  __host__ __device__ RankSet everyone() const { return RankSet::first(size); }
  __host__ __device__ Control& control() const { return *reinterpret_cast<Control*>(window); }

  // The place in `peer`'s window that corresponds to `ours`.
  template <class T>
  __host__ __device__ T* at(int peer, T* ours) const {
    return reinterpret_cast<T*>(reinterpret_cast<byte*>(ours) + distances[peer]);
  }
};

}  // namespace deep_ep
