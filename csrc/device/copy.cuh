// Row copies between global and shared memory, each made by a warp. This is the only place where the architectures
// differ: sm90 hands a row to the copy engine (TMA) in one instruction, while sm80 and sm86 load it with cp.async and
// store it in 16-byte vectors. Either way loads are asynchronous and take no registers.
//
//   copy_in        starts a load, and arrives on `landed` once it and the words requested before it are there
//   copy_out       starts a store
//   await_reads    the warp's stores have read their shared memory, which may now be overwritten
//   await_writes   they have reached global memory, so that a fence_release covers them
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

// Straight from global to global memory, through registers: for warps that have no stage.
__device__ inline void copy_vectors(byte* to, const byte* from, int bytes) {
  constexpr int kBatch = 4, kStep = kWarpSize * kVectorBytes;
#pragma unroll 1
  for (int at = lane() * kVectorBytes; at < bytes; at += kBatch * kStep) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) vectors[i] = load_vector(from + at + i * kStep, Cache::stream());
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * kStep < bytes) store_vector(to + at + i * kStep, vectors[i]);
    }
  }
}

// Likewise one row of a narrow matrix, at any strides.
__device__ inline void copy_words(byte* to, const Matrix& from, int64_t row) {
#pragma unroll 1
  for (int word = lane(); word < from.words(); word += kWarpSize) {
    reinterpret_cast<uint32_t*>(to)[word] = from.word(row, word);
  }
}

// Requests one row of a narrow matrix, at any strides. A copy_in on the same barrier must follow.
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

#if DEEP_EP_SM90

namespace detail {

// The copy engine is a separate "proxy": barriers and flags order its accesses with ordinary ones only across these.
__device__ inline void fence_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ inline void fence_proxy_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace detail

__device__ inline void copy_in(byte* to, const byte* from, int bytes, Cache cache, Barrier& landed) {
  __syncwarp();
  if (lane() != 0) return;
  detail::fence_proxy_global();  // After the flag that announced the source.
  detail::fence_proxy_shared();  // After ordinary reads of what we overwrite.
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(landed.address()), "r"(bytes) : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(cache.policy)
      : "memory");
}

__device__ inline void copy_out(byte* to, const byte* from, int bytes, Cache cache) {
  if (lane() != 0) return;
  detail::fence_proxy_global();  // After the flag that freed the target.
  detail::fence_proxy_shared();  // After copy_words_in, whose writes are ordinary ones.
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
  detail::fence_proxy_global();  // Before the flag that will announce them.
  __syncwarp();
}

#else

__device__ inline void copy_in(byte* to, const byte* from, int bytes, Cache cache, Barrier& landed) {
#pragma unroll 4
  for (int at = lane() * kVectorBytes; at < bytes; at += kWarpSize * kVectorBytes) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to + at)),
                 "l"(from + at), "l"(cache.policy)
                 : "memory");
  }
  detail::hold_until_copied(landed);
  __syncwarp();
  if (lane() == 0) landed.arrive();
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

#endif

}  // namespace deep_ep
