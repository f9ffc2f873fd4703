// Hands out numbered work items to warps through an atomic counter. Because items are claimed rather than assigned, a
// kernel makes progress however few of its blocks are resident, and a slow SM simply takes fewer items.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"

namespace deep_ep {

// Calls `work(index)` for each item of [0, count) that this warp claims, in ascending order, and stops early if `work`
// returns false. Called by a whole warp. `counter` must be 0 when the kernel starts.
template <class Work>
__device__ void for_each_claim(uint32_t* counter, unsigned count, Work work) {
  const auto claim = [counter] { return lane() == 0 ? fetch_increment(counter) : 0; };
  for (unsigned index = from_lane(0, claim()); index < count;) {
    const unsigned next = claim();  // Claiming one item ahead hides the atomic's latency behind the work.
    if (!work(index)) return;
    index = from_lane(0, next);
  }
}

}  // namespace deep_ep
