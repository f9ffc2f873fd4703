// The definition of network.cuh on NVSHMEM's public device API. Each NVSHMEM call expands to a lot of code, so the
// wrappers are not inlined.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/warp.cuh"
#include "transport/network.cuh"

namespace deep_ep::network {

__device__ inline int operation(Signal signal) {
  return signal.update == Signal::kSet ? NVSHMEM_SIGNAL_SET : NVSHMEM_SIGNAL_ADD;
}

__device__ __noinline__ void put_by_warp(void* to, const void* from, int bytes, Signal signal, int pe) {
  nvshmemx_putmem_signal_nbi_warp(to, from, bytes, signal.word, signal.value, operation(signal), pe);
}

__device__ __noinline__ void put_by_thread(void* to, const void* from, int bytes, Signal signal, int pe) {
  nvshmem_putmem_signal_nbi(to, from, bytes, signal.word, signal.value, operation(signal), pe);
}

__device__ __noinline__ void signal(Signal signal, int pe) {
  nvshmemx_signal_op(signal.word, signal.value, operation(signal), pe);
}

// A test that succeeds ends with NVSHMEM's consistency step, in which the proxy thread flushes the NIC's writes.
__device__ __noinline__ void acquire(uint64_t* word) {
  __syncwarp();
  if (lane() == 0) nvshmem_uint64_test(word, NVSHMEM_CMP_GE, 0);
  __syncwarp();
}

// One thread calls nvshmem_fence or nvshmem_quiet. The call also covers the threads that have synchronized with that
// thread, so the first __syncwarp extends it to the whole warp. The second holds the other lanes until it is done.
__device__ __noinline__ void fence() {
  __syncwarp();
  if (lane() == 0) nvshmem_fence();
  __syncwarp();
}

__device__ __noinline__ void quiet() {
  __syncwarp();
  if (lane() == 0) nvshmem_quiet();
  __syncwarp();
}

__device__ inline void progress() {}

}  // namespace deep_ep::network
