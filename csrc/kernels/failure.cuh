// How a kernel fails without trapping: it leaves a record for the host, tells its peers, and spoils its outputs.
#pragma once

#include "kernels/context.hpp"
#include "layout/ring.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// A failure squeezed into the one word that peers get.
struct FailureSignal {
  Cause cause;
  RankSet ranks;
  int rank_block;

  __device__ static FailureSignal unpack(uint64_t word) {
    return {Cause(word >> 48), {uint32_t(word)}, uint16_t(word >> 32)};
  }
  __device__ uint64_t pack() const { return uint64_t(cause) << 48 | uint64_t(rank_block) << 32 | ranks.bits; }
};

__device__ inline bool has_failed(const Context& context) { return load_relaxed(&context.health->failed); }

// Whether the host wants waits to end, after Ctrl-C. This is a read across PCIe.
__device__ inline bool is_abandoned(const Context& context) {
  return lanes_where(lane() == 0 && load_relaxed(&context.failure->abandon));
}

// Marks the mode as failed. Only the first failure is recorded; `add_details` fills in what is particular to it.
template <class AddDetails>
__device__ bool fail(const Context& context, FailureSignal failure_signal, int reporter, AddDetails add_details) {
  if (!lanes_where(lane() == 0 && atomicExch(&context.health->failed, Health::kFailed) != Health::kFailed))
    return false;
  if (lane() == 0) {
    Failure& failure = *context.failure;
    failure.reporter = reporter;
    failure.rank_block = failure_signal.rank_block;
    failure.ranks = failure_signal.ranks;
    failure.ours = context.signature;
    add_details(failure);
    fence_release();  // The host reads the record once it sees the cause.
    store_relaxed(reinterpret_cast<uint32_t*>(&failure.cause), uint32_t(failure_signal.cause));
  }
  return true;
}

__device__ __noinline__ inline void fail(const Context& context, FailureSignal failure_signal, int reporter) {
  fail(context, failure_signal, reporter, [](Failure&) {});
}

// For a failure that peers cannot see for themselves, so that they need not sit out their own time-out.
__device__ __noinline__ inline void fail_and_notify(const Context& context, FailureSignal failure_signal, int rows = 0,
                                                    int capacity = 0) {
  const Group& group = context.group;
  if (!fail(context, failure_signal, group.rank(),
            [&](Failure& failure) { failure.rows = rows, failure.capacity = capacity; }))
    return;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const RankSet others = group.everyone_in(rank_block) & RankSet{lanes_where(lane_rank(rank_block) != group.rank())};
    signal(group, context.health->peer_failures, rank_block, others, failure_signal.pack());
  }
}

// If any two ranks differ then each differs from someone, so all of them get here, each with both calls to show.
// `theirs` is from the first of `others`.
__device__ __noinline__ inline void fail_by_mismatch(const Context& context, int rank_block, RankSet others,
                                                     const CallHeader& theirs) {
  fail(context, {Cause::kMismatch, others, rank_block}, context.group.rank(),
       [&](Failure& failure) { failure.theirs = theirs.signature; });
}

// By any thread. Records are numbered, and only one thread can take the number after the last that the host has read:
// so there is one writer at a time, without an atomic on host memory.
__device__ __noinline__ inline void report_bad_input(const Context& context, BadInput entry) {
  BadInputRecord& record = context.status->bad_input;
  const uint32_t read = load_relaxed(&record.read);
  if (atomicCAS(&context.group.control().progress.bad_inputs, read, read + 1) != read) return;
  record.entry = entry;
  fence_release();  // The host reads the record once it sees its number.
  store_relaxed(&record.written, read + 1);
}

// By a block. Sets every bit of rows [begin, end) of a contiguous matrix: NaN in any float, -1 in any integer.
__device__ __noinline__ inline void fill_with_ones(Matrix matrix, int begin, int end) {
  const int64_t words = int64_t{end - begin} * matrix.words();
#pragma unroll 1
  for (int64_t word = threadIdx.x; word < words; word += blockDim.x) matrix.row<uint32_t>(begin)[word] = ~0u;
}

// Absent if `values` is null.
__device__ inline Matrix as_matrix(int32_t* values, int columns = 1) {
  return {reinterpret_cast<byte*>(values), columns * kWordBytes, kWordBytes, values ? columns * kWordBytes : 0};
}

// By a block.
__device__ inline void poison(const Payload& out, int rows) {
  fill_with_ones(out.rows, 0, rows);
  fill_with_ones(out.indices, 0, rows);
  fill_with_ones(out.weights, 0, rows);
  fill_with_ones(out.scales, 0, rows);
}

}  // namespace deep_ep
