// Single loads, stores, atomics and fences in inline PTX. Each acts for the calling thread alone. Whatever crosses
// ranks has system scope, because a peer may be on another GPU.
#pragma once

#include "layout/basics.hpp"

#if __CUDA_ARCH__ >= 900 && !defined(DISABLE_SM90_FEATURES)
#define DEEP_EP_SM90 1
#else
#define DEEP_EP_SM90 0
#endif

namespace deep_ep {

__device__ inline uint64_t load_acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// The same, for what the other blocks of this GPU have released.
__device__ inline uint32_t load_acquire_gpu(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline uint32_t load_relaxed(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline uint64_t load_relaxed(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline void store_relaxed(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ inline void store_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Whoever sees a later store of this thread also sees its earlier stores, and those of the threads that it has
// synchronized with at a barrier. The fence has system scope, and is an acquire fence too.
__device__ inline void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same between the blocks of one GPU.
__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Adds one to a counter and returns the old value. The thread does not stall until it uses the result. The unusual
// wrap-around limit keeps ptxas from turning this into a warp-aggregated `add`, which would stall at once.
__device__ inline uint32_t fetch_increment(uint32_t* counter) {
  uint32_t number;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xfffffffe;" : "=r"(number) : "l"(counter));
  return number;
}

// A release store for the other blocks of this GPU. A block that acquires the value also sees the writes that a
// fence_release would cover.
__device__ inline void store_release_gpu(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

// This and compare_and_swap are relaxed atomics between the blocks of one GPU. Both return the old value.
__device__ inline uint64_t fetch_add(uint64_t* to, uint64_t value) {
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(to) : "memory");
  return value;
}

__device__ inline uint64_t compare_and_swap(uint64_t* at, uint64_t expected, uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(at), expected, value);
}

// An atomic maximum within one GPU. Like add_to, it returns nothing, so the thread does not wait for it.
__device__ inline void atomic_max(uint64_t* at, uint64_t value) {
  asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

// Floats are compared by their bits, so neither value may be negative.
__device__ inline void atomic_max(float* at, float value) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(at), "r"(__float_as_uint(value)) : "memory");
}

__device__ inline void add_to(uint32_t* at, uint32_t value) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

// An atomic addition in a peer's window. It needs native atomics between the two GPUs, which PCIe cards usually lack.
__device__ inline void add_to_peer(uint64_t* at, uint64_t value) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}

__device__ inline uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// An L2 eviction policy. The caller's tensors are touched only once, so they use stream(), which evicts them first.
// That leaves the cache to the rings, which use keep(): a slot is read microseconds after it is written, and need not
// go through DRAM.
struct Cache {
  uint64_t policy;

  __device__ static Cache stream() {
    Cache cache;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(cache.policy));
    return cache;
  }

  __device__ static Cache keep() {
    Cache cache;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(cache.policy));
    return cache;
  }
};

__device__ inline void store_vector(void* to, uint4 value, Cache cache) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w), "l"(cache.policy)
               : "memory");
}

__device__ inline void store_vector(void* to, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

// Does not allocate in L1, because the data is read only once.
__device__ inline uint4 load_vector(const void* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from)
               : "memory");
  return value;
}

__device__ inline uint4 load_vector(const void* from, Cache cache) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(cache.policy)
               : "memory");
  return value;
}

__device__ inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// The start of the block's dynamic shared memory.
__device__ inline byte* shared_memory() {
  extern __shared__ __align__(kLineBytes) byte memory[];
  return memory;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An acquiring exchange and a releasing compare-and-swap, with which the warps of one block pass a word through shared
// memory. Both return the old value. An acquiring load and a releasing store would be enough for the hardware, but
// compute-sanitizer's racecheck cannot tell those from a race.
__device__ inline uint64_t swap_and_acquire_block(uint64_t* at, uint64_t value) {
  asm volatile("atom.acquire.cta.shared.exch.b64 %0, [%1], %0;" : "+l"(value) : "r"(shared_address(at)) : "memory");
  return value;
}

__device__ inline uint64_t release_if_equal_block(uint64_t* at, uint64_t expected, uint64_t value) {
  asm volatile("atom.release.cta.shared.cas.b64 %0, [%1], %2, %0;"
               : "+l"(value)
               : "r"(shared_address(at)), "l"(expected)
               : "memory");
  return value;
}

}  // namespace deep_ep
