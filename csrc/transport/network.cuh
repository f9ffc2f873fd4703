// The interface through which a rank reaches the ranks whose windows it has not mapped. Each module includes one
// definition of these functions: nvshmem.cuh or no_network.cuh.
//
// The functions promise what NVSHMEM promises on a real network, and no more:
//
//   - A target address is given in this rank's window, and names the same place in the target's window. A put's
//     source must be in this rank's window too.
//   - A put returns at once, and may read its source at any time until its signal has been seen.
//   - A put's signal lands after that put's bytes. Nothing else is ordered, not even two signals to the same word.
//   - On some GPUs, a running kernel that has seen a put's signal must call `acquire` before it reads the bytes.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep::network {

// An update of a 64-bit flag on the target.
struct Signal {
  enum Update { kSet, kAdd };

  uint64_t* word;
  uint64_t value;
  Update update = kSet;
};

// Put-with-signal, called by a whole warp or by one thread. The network card reads the source, so the threads that
// wrote it must have synchronized with the caller, and the caller must then have made a system-scope release fence.
__device__ void put_by_warp(void* to, const void* from, int bytes, Signal signal, int pe);
__device__ void put_by_thread(void* to, const void* from, int bytes, Signal signal, int pe);

// Sends a signal without data. Called by one thread.
__device__ void signal(Signal signal, int pe);

// Makes the bytes of every put whose signal the warp has seen visible to it. `word` is any flag in this rank's window.
// Called by a whole warp.
__device__ void acquire(uint64_t* word);

// Whatever this rank has sent so far lands on each target before anything that the warp sends to it afterwards. Called
// by a whole warp.
__device__ void fence();

// Waits until everything that the warp has sent has landed, so that the sources can be reused. Called by a whole warp.
__device__ void quiet();

// Called by the waiting warp between the polls of every wait. It lets a network that makes no progress by itself, such
// as the one in tests/strict, deliver puts.
__device__ void progress();

}  // namespace deep_ep::network
