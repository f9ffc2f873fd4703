// How a rank reaches those whose windows it has not mapped. Each module includes one definition of these functions.
//
// They promise what NVSHMEM does on a real network, and no more:
//
//   - Addresses are in our own window, and name the same place in the target's. A put's source must be there too.
//   - A put returns at once, and may read its source at any time until its signal has been seen.
//   - Its signal lands after its own bytes. Nothing else is ordered: not even two signals to one word.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep::network {

struct Signal {
  enum Update { kSet, kAdd };

  uint64_t* word;
  uint64_t value;
  Update update = kSet;
};

// Whoever wrote the source must have released it to the caller, and the caller to the system.
__device__ void put_by_warp(void* to, const void* from, int bytes, Signal signal, int pe);
__device__ void put_by_thread(void* to, const void* from, int bytes, Signal signal, int pe);

// By one thread.
__device__ void signal(Signal signal, int pe);

// What this rank has sent so far lands on each target before what the warp sends it next.
__device__ void fence();

// What the warp has sent so far has landed, so its sources are free.
__device__ void quiet();

// Called between the polls of every wait, for a network that does not move by itself.
__device__ void progress();

}  // namespace deep_ep::network
