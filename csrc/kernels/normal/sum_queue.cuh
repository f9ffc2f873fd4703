// The queue in shared memory through which the reducers of a combine warp group pass finished sums to the group's
// network warps. A sum is ready when all reducers have enqueued it, and whichever network warp is free dequeues it.
#pragma once

#include "device/barrier.cuh"
#include "device/warp.cuh"
#include "kernels/normal/params.hpp"
#include "kernels/normal/term.cuh"

namespace deep_ep {

// One warp's view of its warp group's queue.
class SumQueue {
 public:
  __device__ SumQueue(const StageLayout& stages, int warp_group, bool is_first_reducer)
      : cursor_(stages.bytes() + warp_group * WarpRoles::kSumQueueBytes), is_first_reducer_(is_first_reducer) {}

  // Called by one warp of the warp group. The block must pass a __syncthreads before it uses the queue.
  __device__ void init(int reducers) const {
    if (lane() >= kItems) return;
    storage().items[lane()].filled.init(reducers);
    storage().items[lane()].taken.init(kWarpSize);
    if (lane() == 0) storage().next_position = 0;
  }

  // Called by every reducer warp after it has stored its range of the sum. Its arrival on `filled` releases those
  // stores to the network warp.
  __device__ void enqueue(Sum sum) {
    Item& next = storage().items[cursor_ % kItems];
    // Wait until the item's previous sum has been dequeued. On the first pass through the queue this returns at once.
    next.taken.wait((cursor_ / kItems & 1) ^ 1);
    cursor_ = cursor_ / kPositions * kPositions + (cursor_ + 1) % kPositions;
    __syncwarp();  // Lane 0 arrives for the whole warp, so the stores of all lanes must come first.
    if (lane() == 0 && is_first_reducer_) next.sum = sum;
    if (lane() == 0) next.filled.arrive();
  }

  // Called by every reducer warp when it exits. Enqueues one stop marker for each network warp.
  __device__ void close() {
#pragma unroll 1
    for (int i = 0; i != WarpRoles::kNetworkWarps; ++i) enqueue({Sum::kNoMore});
  }

  // Called by a network warp. Claims the next position in the queue, and waits for the sum at that position.
  __device__ Sum dequeue() const {
    const unsigned position = from_lane(0, lane() == 0 ? atomicAdd(&storage().next_position, 1) : 0);
    Item& item = storage().items[position % kItems];
    item.filled.wait(position / kItems & 1);
    const Sum sum = item.sum;
    item.taken.arrive();
    return sum;
  }

 private:
  static constexpr int kItems = 4, kPositions = 2 * kItems;
  static_assert(kItems >= WarpRoles::kNetworkWarps,
                "with fewer items than network warps, two warps could wait on the same item and confuse its parities");

  struct Item {
    Barrier filled, taken;
    Sum sum;
  };

  struct Storage {
    Item items[kItems];
    unsigned next_position;  // The number of positions that the network warps have claimed.
  };
  static_assert(sizeof(Storage) <= WarpRoles::kSumQueueBytes);

  __device__ Storage& storage() const {
    return *reinterpret_cast<Storage*>(shared_memory() + cursor_ / kPositions * kPositions);
  }

  // The queue's offset in shared memory, plus the number of sums that this warp has enqueued, modulo kPositions. The
  // two share a word because a reducer has no register to spare.
  unsigned cursor_;
  bool is_first_reducer_;
};

}  // namespace deep_ep
