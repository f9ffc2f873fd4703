// The ranks of our node. Their windows are mapped into this process, so that ordinary loads and stores reach them.
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

struct Peers {
  int rank;
  int size;
  byte* windows[kWarpSize];

  __host__ __device__ RankSet everyone() const { return RankSet::first(size); }
  __host__ __device__ Control& control() const { return *reinterpret_cast<Control*>(windows[rank]); }

  // The place in `peer`'s window that corresponds to `ours`.
  template <class T>
  __host__ __device__ T* at(int peer, T* ours) const {
    return reinterpret_cast<T*>(windows[peer] + (reinterpret_cast<const byte*>(ours) - windows[rank]));
  }
};

}  // namespace deep_ep
