// Hands out numbered work items to warps through an atomic counter. Because items are claimed rather than assigned, a
// kernel makes progress however few of its blocks are resident, and a slow SM simply takes fewer items.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"

namespace deep_ep {

// Calls `work(index)` for each item of [0, count) that this warp claims, in ascending order, and stops early if `work`
// returns false. Called by a whole warp. `counter` must be 0 when the kernel starts.
//
// `position` numbers the warps of a block that share the counter. Only count / gridDim.x of them, rounded up, take
// part. Otherwise the block that starts first could claim all of a small count, and one SM would move all the bytes.
template <class Work>
__device__ void for_each_claim(uint32_t* counter, unsigned count, int position, Work work) {
  if (position * gridDim.x >= count) return;
  const auto claim = [counter] { return lane() == 0 ? fetch_increment(counter) : 0; };
  // Claiming one item ahead hides the atomic's latency behind the work. With few items, though, it would give one warp
  // two while another has none.
  const bool claims_ahead = count > kWarpSize * gridDim.x;
  for (unsigned index = from_lane(0, claim()); index < count;) {
    unsigned next = claims_ahead ? claim() : 0;
    if (!work(index)) return;
    if (!claims_ahead) next = claim();
    index = from_lane(0, next);
  }
}

// Counts one of `count` items as done, and returns whether it was the last. `counter` is 0 before the first item, and
// again after the last. It orders no memory accesses. Called by a whole warp.
__device__ inline bool is_last_done(uint32_t* counter, unsigned count) {
  return count == 1 || lanes_where(lane() == 0 && atomicInc(counter, count - 1) == count - 1);
}

// The same for an item that the warp has written. If the last warp then calls release_writes, that covers all items.
__device__ inline bool is_last_written(uint32_t* counter, unsigned count) {
  __syncwarp();
  if (count != 1) fence_gpu();
  return is_last_done(counter, count);
}

}  // namespace deep_ep
