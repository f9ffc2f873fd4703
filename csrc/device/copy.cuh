// Row copies between global and shared memory. Every function is called by a whole warp.
//
// sm90 copies a row with one TMA instruction. sm80 and sm86 load it with cp.async and store it in 16-byte vectors.
// On both, loads are asynchronous and use no registers for the data, and the interface is the same:
//
//   copy_in        starts a load into shared memory. The barrier `landed` completes once the row, and any words
//                  requested before it with copy_words_in, have arrived.
//   copy_out       starts a store from shared memory.
//   await_reads    waits until the warp's stores have read their shared memory, which may then be overwritten.
//   await_writes   waits until the warp's stores have reached global memory, so that a fence_release covers them.
//   follow_flags   must come between a wait for a flag and the copies that the flag allows. Copies from and to the
//                  caller's tensors need none, since nothing else in the kernel touches those bytes.
//   finish_shared_writes   must come between the warp's own stores to shared memory and a copy_out of them.
#pragma once

#include "device/barrier.cuh"
#include "device/warp.cuh"

namespace deep_ep {

namespace detail {

// Keeps `landed` from completing before this thread's cp.async copies have.
__device__ inline void hold_until_copied(Barrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(landed.address()) : "memory");
}

}  // namespace detail

// Copies from global to global memory through registers, for warps that have no stage.
__device__ inline void copy_vectors(byte* to, const byte* from, int bytes, Cache for_source = Cache::stream()) {
  constexpr int kBatch = 4, kStep = kWarpSize * kVectorBytes;
#pragma unroll 1
  for (int at = lane() * kVectorBytes; at < bytes; at += kBatch * kStep) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) vectors[i] = load_vector(from + at + i * kStep, for_source);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) store_vector(to + at + i * kStep, vectors[i]);
    }
  }
}

// Copies one row of a narrow matrix with any strides, such as a token's weights, to contiguous memory.
__device__ inline void copy_words(byte* to, const Matrix& from, int64_t row) {
#pragma unroll 1
  for (int word = lane(); word < from.words(); word += kWarpSize) {
    reinterpret_cast<uint32_t*>(to)[word] = from.word(row, word);
  }
}

// Starts to load one row of a narrow matrix with any strides into shared memory. A copy_in on the same barrier must
// follow, because only that arrives on the barrier.
__device__ inline void copy_words_in(byte* to, const Matrix& from, int64_t row, Barrier& landed) {
  if (lane() >= from.words()) return;
#pragma unroll 1
  for (int word = lane(); word < from.words(); word += kWarpSize) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + word * kWordBytes)),
                 "l"(from.row(row) + word * from.word_stride)
                 : "memory");
  }
  detail::hold_until_copied(landed);
}

// Takes the place of a copy_in that has no row to load.
__device__ inline void arrive_without_copy(Barrier& landed) {
  __syncwarp();
  if (lane() == 0) landed.arrive();
}

#if DEEP_EP_SM90

namespace detail {

// TMA accesses memory through the async proxy. Barriers and flags order those accesses with ordinary loads and stores
// only if one of these fences lies between them.
__device__ inline void fence_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ inline void fence_proxy_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane, which is always the same. With `lane() == 0` instead, the compiler would not know that one thread
// issues a copy, and would loop over the lanes.
__device__ inline bool is_elected() {
  uint32_t is_leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_leader));
  return is_leader;
}

}  // namespace detail

__device__ inline void copy_in(byte* to, const byte* from, int bytes, Cache cache, Barrier& landed) {
  __syncwarp();
  if (!detail::is_elected()) return;
  detail::fence_proxy_shared();  // Orders the load after ordinary reads of the shared memory that it overwrites.
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(landed.address()), "r"(bytes) : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(cache.policy)
      : "memory");
}

__device__ inline void copy_out(byte* to, const byte* from, int bytes, Cache cache) {
  if (!detail::is_elected()) return;
  detail::fence_proxy_shared();  // Orders the store after copy_words_in, whose writes are ordinary ones.
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes), "l"(cache.policy)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void await_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

__device__ inline void await_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  detail::fence_proxy_global();  // Orders the stores before the flag that will announce them.
  __syncwarp();
}

__device__ inline void follow_flags() { detail::fence_proxy_global(); }

__device__ inline void finish_shared_writes() {
  detail::fence_proxy_shared();
  __syncwarp();
}

#else

__device__ inline void copy_in(byte* to, const byte* from, int bytes, Cache cache, Barrier& landed) {
#pragma unroll 4
  for (int at = lane() * kVectorBytes; at < bytes; at += kWarpSize * kVectorBytes) {
    // ptxas 13.1 to 13.3 can turn the hint into an illegal instruction for sm90 and later, also when a driver compiles
    // PTX that was made for an older GPU.
#if __CUDA_ARCH__ >= 900 || defined(DEEP_EP_HAS_AMPERE_PTX)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + at)), "l"(from + at) : "memory");
#else
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to + at)),
                 "l"(from + at), "l"(cache.policy)
                 : "memory");
#endif
  }
  detail::hold_until_copied(landed);
  arrive_without_copy(landed);
}

__device__ inline void copy_out(byte* to, const byte* from, int bytes, Cache cache) {
  constexpr int kBatch = 4, kStep = kWarpSize * kVectorBytes;
#pragma unroll 1
  for (int at = lane() * kVectorBytes; at < bytes; at += kBatch * kStep) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) vectors[i] = *reinterpret_cast<const uint4*>(from + at + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) store_vector(to + at + i * kStep, vectors[i], cache);
    }
  }
}

__device__ inline void await_reads() { __syncwarp(); }
__device__ inline void await_writes() { __syncwarp(); }
__device__ inline void follow_flags() {}
__device__ inline void finish_shared_writes() { __syncwarp(); }

#endif

}  // namespace deep_ep
