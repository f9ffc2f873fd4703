// A queue in shared memory that takes a team's finished sums from all of its summers to whichever of its couriers is
// free. On one node it does nothing.
#pragma once

#include "device/barrier.cuh"
#include "device/warp.cuh"
#include "kernels/normal/params.hpp"
#include "kernels/normal/term.cuh"

namespace deep_ep {

class SumQueue {
 public:
  __device__ SumQueue(const StageLayout& stages, int warp_group, bool is_first_reducer)
      : storage_(
            *reinterpret_cast<Storage*>(shared_memory() + stages.bytes() + warp_group * WarpRoles::kSumQueueBytes)),
        is_first_reducer_(is_first_reducer) {}

  // By one warp of the team, before a __syncthreads.
  __device__ void init(int reducers) const {
    if (!kAcrossNodes || lane() >= kItems) return;
    storage_.items[lane()].filled.init(reducers);
    storage_.items[lane()].taken.init(kWarpSize);
    if (lane() == 0) storage_.positions = 0;
  }

  // By every summer, which releases its stores to the courier.
  __device__ void give(Sum sum) {
    if (!kAcrossNodes) return;
    Item& next = storage_.items[given_ % kItems];
    next.taken.wait((given_++ / kItems & 1) ^ 1);  // Passes at once on the first lap.
    __syncwarp();
    if (lane() == 0 && is_first_reducer_) next.sum = sum;
    if (lane() == 0) next.filled.arrive();
  }

  __device__ void close() {
#pragma unroll 1
    for (int i = 0; kAcrossNodes && i != WarpRoles::kNetworkWarps; ++i) give({Sum::kNoMore});
  }

  __device__ Sum take() const {
    const unsigned position = from_lane(0, lane() == 0 ? atomicAdd(&storage_.positions, 1) : 0);
    Item& ours = storage_.items[position % kItems];
    ours.filled.wait(position / kItems & 1);
    const Sum sum = ours.sum;
    ours.taken.arrive();
    return sum;
  }

 private:
  static constexpr int kItems = 4;
  static_assert(kItems >= WarpRoles::kNetworkWarps, "or a courier could be a lap ahead of its tray");

  struct Item {
    Barrier filled, taken;
    Sum sum;
  };

  struct Storage {
    Item items[kItems];
    unsigned positions;  // That couriers have taken.
  };
  static_assert(!kAcrossNodes || sizeof(Storage) <= WarpRoles::kSumQueueBytes);

  Storage& storage_;
  bool is_first_reducer_;
  unsigned given_ = 0;
};

}  // namespace deep_ep
