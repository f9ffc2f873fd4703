// A queue in shared memory that takes a team's finished sums from all of its summers to whichever of its couriers is
// free. On one node it does nothing.
#pragma once

#include "device/barrier.cuh"
#include "device/warp.cuh"
#include "kernels/normal/params.hpp"
#include "kernels/normal/term.cuh"

namespace deep_ep {

class Handover {
 public:
  __device__ Handover(const StageLayout& stages, int team, bool is_first_summer)
      : desk_(*reinterpret_cast<Desk*>(shared_memory() + stages.bytes() + team * Crew::kHandoverBytes)),
        is_first_summer_(is_first_summer) {}

  // By one warp of the team, before a __syncthreads.
  __device__ void init(int summers) const {
    if (!kAcrossNodes || lane() >= kTrays) return;
    desk_.trays[lane()].filled.init(summers);
    desk_.trays[lane()].taken.init(kWarpSize);
    if (lane() == 0) desk_.turns = 0;
  }

  // By every summer, which releases its stores to the courier.
  __device__ void give(Sum sum) {
    if (!kAcrossNodes) return;
    Tray& next = desk_.trays[given_ % kTrays];
    next.taken.wait((given_++ / kTrays & 1) ^ 1);  // Passes at once on the first lap.
    __syncwarp();
    if (lane() == 0 && is_first_summer_) next.sum = sum;
    if (lane() == 0) next.filled.arrive();
  }

  __device__ void close() {
#pragma unroll 1
    for (int i = 0; kAcrossNodes && i != Crew::kCouriers; ++i) give({Sum::kNoMore});
  }

  __device__ Sum take() const {
    const unsigned turn = from_lane(0, lane() == 0 ? atomicAdd(&desk_.turns, 1) : 0);
    Tray& ours = desk_.trays[turn % kTrays];
    ours.filled.wait(turn / kTrays & 1);
    const Sum sum = ours.sum;
    ours.taken.arrive();
    return sum;
  }

 private:
  static constexpr int kTrays = 4;
  static_assert(kTrays >= Crew::kCouriers, "or a courier could be a lap ahead of its tray");

  struct Tray {
    Barrier filled, taken;
    Sum sum;
  };

  struct Desk {
    Tray trays[kTrays];
    unsigned turns;  // That couriers have taken.
  };
  static_assert(!kAcrossNodes || sizeof(Desk) <= Crew::kHandoverBytes);

  Desk& desk_;
  bool is_first_summer_;
  unsigned given_ = 0;
};

}  // namespace deep_ep
