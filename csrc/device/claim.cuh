// Hands out numbered work to warps. Because items are claimed and not assigned, a kernel makes progress with however
// many of its blocks are resident, and a slow SM simply takes fewer.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"

namespace deep_ep {

// Calls `work(index)` for this warp's share of [0, count), in ascending order, until it returns false.
template <class Work>
__device__ void for_each_claim(uint32_t* counter, unsigned count, Work work) {
  const auto claim = [counter] { return lane() == 0 ? take_number(counter) : 0; };
  for (unsigned index = from_lane(0, claim()); index < count;) {
    const unsigned next = claim();  // The answer travels while we work.
    if (!work(index)) return;
    index = from_lane(0, next);
  }
}

}  // namespace deep_ep
