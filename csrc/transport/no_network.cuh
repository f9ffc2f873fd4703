// The core module's definition of network.cuh. In that module every rank is mapped, so nothing is ever sent.
#pragma once

#include "transport/network.cuh"

namespace deep_ep::network {

__device__ inline void put_by_warp(void*, const void*, int, Signal, int) { __builtin_unreachable(); }
__device__ inline void put_by_thread(void*, const void*, int, Signal, int) { __builtin_unreachable(); }
__device__ inline void signal(Signal, int) { __builtin_unreachable(); }
__device__ inline void acquire(uint64_t*) {}
__device__ inline void fence() {}
__device__ inline void quiet() {}
__device__ inline void progress() {}

}  // namespace deep_ep::network
