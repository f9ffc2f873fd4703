// The kernels that copy experts into other ranks' spare slots, and add the slots' gradients to the experts'. The slots
// lie in a window of their own, and ranks reach those of their node directly:
//
//   weights:    meet_kernel | push_kernel writes the peers' slots | meet_kernel | unstage_kernel
//   gradients:  stage_kernel | meet_kernel | add_kernel reads the peers' slots | meet_kernel | poison_sums_kernel
//
// meet_kernel is a handshake. The first proves that the peers' slots are free for weights, or hold their gradients. The
// second proves that all ranks are done with this rank's slots. No other kernel waits, and this one is a single warp,
// so a transfer cannot keep a dispatch on another stream off the SMs.
#pragma once

#include "device/sum.cuh"
#include "kernels/normal/handshake.cuh"
#include "kernels/transfers/params.hpp"

namespace deep_ep {

namespace detail {

// Returns the local expert of `owner` that a slot of `holder` holds, or -1. Both are local ranks.
__device__ inline int held_expert(const SlotMapping& mapping, int holder, int slot, int owner) {
  const unsigned expert = unsigned(mapping.experts[holder * mapping.slots + slot]) - owner * mapping.local_experts;
  return expert < mapping.local_experts ? int(expert) : -1;
}

__device__ inline bool is_used(const SlotParams& p, int slot) {
  const Peers& peers = p.context.group.peers;
  return unsigned(p.mapping.experts[peers.rank * p.mapping.slots + slot]) < peers.size * p.mapping.local_experts;
}

__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

// This and poison_by_grid are called by all threads of every block.
__device__ inline void copy_by_grid(byte* to, const byte* from, int64_t bytes) {
  constexpr int kBatch = 4;
  const int64_t step = grid_threads() * kVectorBytes;
#pragma unroll 1
  for (int64_t at = grid_thread() * kVectorBytes; at < bytes; at += kBatch * step) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * step < bytes) vectors[i] = load_vector(from + at + i * step);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * step < bytes) store_vector(to + at + i * step, vectors[i]);
    }
  }
}

__device__ inline void poison_by_grid(byte* to, int64_t bytes) {
#pragma unroll 1
  for (int64_t at = grid_thread() * kVectorBytes; at < bytes; at += grid_threads() * kVectorBytes)
    store_vector(to + at, {~0u, ~0u, ~0u, ~0u});
}

// Eight consecutive elements of any float type, in fp32.
struct Eight {
  float2 pairs[4];

  __device__ static int bytes(Element element) { return element == Element::kFloat32 ? 32 : 16; }

  __device__ static Eight load(const byte* from, Element element) {
    if (element == Element::kFloat32) {
      const float4 *vectors = reinterpret_cast<const float4*>(from), low = vectors[0], high = vectors[1];
      return {{{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}}};
    }
    const uint4 words = load_vector(from);
    const auto widen = [&](uint32_t word) {
      return element == Element::kFloat16 ? Word<__half>::widen(word) : Word<__nv_bfloat16>::widen(word);
    };
    return {{widen(words.x), widen(words.y), widen(words.z), widen(words.w)}};
  }

  __device__ void add(const Eight& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i].x += other.pairs[i].x, pairs[i].y += other.pairs[i].y;
  }

  __device__ void store(byte* to, Element element) const {
    if (element == Element::kFloat32) {
      reinterpret_cast<float4*>(to)[0] = {pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y};
      reinterpret_cast<float4*>(to)[1] = {pairs[2].x, pairs[2].y, pairs[3].x, pairs[3].y};
      return;
    }
    const auto narrow = [&](int i) {
      return element == Element::kFloat16 ? Word<__half>::narrow(pairs[i]) : Word<__nv_bfloat16>::narrow(pairs[i]);
    };
    store_vector(to, {narrow(0), narrow(1), narrow(2), narrow(3)});
  }
};

// Numbers the node's slots by local rank and then slot. Returns the first from `first` on that holds this rank's local
// `expert`, or the number of slots if none does. Called by a whole warp.
__device__ inline int next_holder(const SlotParams& p, int expert, int first) {
  const Peers& peers = p.context.group.peers;
  const int node_slots = peers.size * p.mapping.slots, number = peers.rank * p.mapping.local_experts + expert;
#pragma unroll 1
  for (; first < node_slots; first += kWarpSize) {
    if (const unsigned found = lanes_where(first + lane() < node_slots && p.mapping.experts[first + lane()] == number))
      return first + lowest_bit(found);
  }
  return node_slots;
}

}  // namespace detail

// A handshake of all ranks. Launched as one warp. A transfer's two handshakes share one trace record.
__global__ void meet_kernel(const __grid_constant__ MeetParams p) {
  const Group& group = p.context.group;
  const bool traced = p.context.trace;
  const Call call = open_call(p.context, {traced && p.is_first, 0, 0, 1});
  if (const int peer = lane(); traced && p.is_first && call.ok && peer < group.peers.size) {
    const int own = group.peers.rank, holder = p.sends_slots ? own : peer, owner = p.sends_slots ? peer : own;
    int rows = 0;
#pragma unroll 1
    for (int slot = 0; slot < p.mapping.slots; ++slot) rows += detail::held_expert(p.mapping, holder, slot, owner) >= 0;
    current_record(p.context).row_bytes = p.row_bytes;
    current_record(p.context).with(group.neighbours().rank_at(peer)).rows = rows;
  }
  // A peer that has given up on this rank no longer keeps its slots for it, although its header has arrived.
  if (!p.is_first && call.ok) detail::adopt_peer_failure(p.context);
  // After a failure, unstage_kernel or poison_sums_kernel poisons the outputs.
  (void)close_call(p.context, call, traced && !p.is_first, 0, kSecondSpan);
}

// `other` has this rank's experts. Each is written to all slots that hold it.
__global__ void __launch_bounds__(SlotParams::kThreads, 1) push_kernel(const __grid_constant__ SlotParams p) {
  const Peers& peers = p.context.group.peers;
  if (has_failed(p.context)) return;
#pragma unroll 1
  for (int i = 0; i < peers.size * p.mapping.slots; ++i) {
    // Each rank starts with its successor, so that they do not all write to the same one.
    const int holder = (peers.rank + 1 + i / p.mapping.slots) % peers.size, slot = i % p.mapping.slots;
    if (const int expert = detail::held_expert(p.mapping, holder, slot, peers.rank); expert >= 0)
      detail::copy_by_grid(peers.at(holder, p.slots) + slot * p.slot_bytes, p.other + expert * p.slot_bytes,
                           p.slot_bytes);
  }
}

// In these two, `other` is the caller's tensor for the slots. It is copied to or from the window, unless it lies there.
__global__ void __launch_bounds__(SlotParams::kThreads, 1) stage_kernel(const __grid_constant__ SlotParams p) {
  if (has_failed(p.context)) return;  // A peer may still be reading the slots.
#pragma unroll 1
  for (int64_t slot = 0, at = 0; slot < p.mapping.slots; ++slot, at += p.slot_bytes) {
    if (detail::is_used(p, slot)) detail::copy_by_grid(p.slots + at, p.other + at, p.slot_bytes);
  }
}

__global__ void __launch_bounds__(SlotParams::kThreads, 1) unstage_kernel(const __grid_constant__ SlotParams p) {
  const bool failed = has_failed(p.context);
#pragma unroll 1
  for (int64_t slot = 0, at = 0; slot < p.mapping.slots && (failed || p.other != p.slots); ++slot, at += p.slot_bytes) {
    if (!detail::is_used(p, slot)) continue;
    failed ? detail::poison_by_grid(p.other + at, p.slot_bytes)
           : detail::copy_by_grid(p.other + at, p.slots + at, p.slot_bytes);
  }
}

// `other` has the gradients of this rank's experts. To each, the kernel adds the gradients of the expert's copies in
// fp32, by rank and then slot. An expert without copies is not touched.
__global__ void __launch_bounds__(SlotParams::kThreads, 1) add_kernel(const __grid_constant__ SlotParams p) {
  using detail::Eight;
  const Peers& peers = p.context.group.peers;
  const int node_slots = peers.size * p.mapping.slots;
  const int slot_step = Eight::bytes(p.slot_element), expert_step = Eight::bytes(p.expert_element);
  const int64_t count = p.slot_bytes / slot_step;
  if (lanes_where(has_failed(p.context))) return;
#pragma unroll 1
  for (int expert = 0; expert < p.mapping.local_experts; ++expert) {
    const int first = detail::next_holder(p, expert, 0);
    byte* own = p.other + expert * count * expert_step;
    if (first == node_slots) continue;
    // All lanes stay in the loop together, as next_holder requires.
#pragma unroll 1
    for (int64_t index = detail::grid_thread(); index - lane() < count; index += detail::grid_threads()) {
      const int64_t at = min(index, count - 1);
      Eight sum = Eight::load(own + at * expert_step, p.expert_element);
#pragma unroll 1
      for (int node_slot = first; node_slot != node_slots; node_slot = detail::next_holder(p, expert, node_slot + 1)) {
        const byte* slot = peers.at(node_slot / p.mapping.slots, p.slots) + node_slot % p.mapping.slots * p.slot_bytes;
        sum.add(Eight::load(slot + at * slot_step, p.slot_element));
      }
      if (index < count) sum.store(own + at * expert_step, p.expert_element);
    }
  }
}

// If the transfer has failed, this poisons the gradients that add_kernel adds to. It comes after the second handshake,
// because only that one shows whether the peers' slots stayed as they were while add_kernel read them.
__global__ void __launch_bounds__(SlotParams::kThreads, 1) poison_sums_kernel(const __grid_constant__ SlotParams p) {
  using detail::Eight;
  if (!lanes_where(has_failed(p.context))) return;
  const int64_t bytes = p.slot_bytes / Eight::bytes(p.slot_element) * Eight::bytes(p.expert_element);
#pragma unroll 1
  for (int expert = 0; expert < p.mapping.local_experts; ++expert) {
    if (detail::next_holder(p, expert, 0) != p.context.group.peers.size * p.mapping.slots)
      detail::poison_by_grid(p.other + expert * bytes, bytes);
  }
}

}  // namespace deep_ep
