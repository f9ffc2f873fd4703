// How a kernel fails without trapping, so that the CUDA context stays usable. It writes a record that the host turns
// into an exception, signals its peers, and poisons its outputs so that they cannot pass for valid results.
//
// A failure stays set on the device, and only low-latency mode can be reset. Kernels that are already queued therefore
// do not wait out another time-out, and do not announce stale data.
#pragma once

#include "kernels/context.hpp"
#include "layout/ring.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// A failure in the form that peers receive, which fits one 64-bit word.
struct FailureSignal {
  Cause cause;
  RankSet ranks;  // The ranks of `rank_block` that caused it.
  int rank_block;

  __device__ static FailureSignal unpack(uint64_t word) {
    return {Cause(word >> 48), {uint32_t(word)}, uint16_t(word >> 32)};
  }
  __device__ uint64_t pack() const { return uint64_t(cause) << 48 | uint64_t(rank_block) << 32 | ranks.bits; }
};

__device__ inline bool has_failed(const Context& context) { return load_relaxed(&context.health->failed); }

// Why the host has asked waiting kernels to stop, as it does after Ctrl-C, or kNone if it has not. This reads host
// memory across PCIe, so it is too slow to call on every poll.
__device__ inline Cause abandoned_because(const Context& context) {
  return Cause(from_lane(0, lane() == 0 ? load_relaxed(&context.failure->abandon) : 0));
}

namespace detail {

// Sets the mode's failure word, and returns whether this thread was the first to. Called by one thread. It takes a lock
// because the word may be in host memory, where an atomic exchange may not work.
__device__ __noinline__ inline bool set_failed(const Context& context) {
  uint32_t *failed = &context.health->failed, *lock = &context.group.own->failure_lock;
  do {
    if (load_relaxed(failed) == Health::kFailed) return false;
  } while (atomicExch(lock, 1));
  fence_release();  // With the next fence, this keeps the load and the store within the lock.
  const bool is_first = load_relaxed(failed) != Health::kFailed;
  store_relaxed(failed, Health::kFailed);
  fence_release();
  atomicExch(lock, 0);
  return is_first;
}

}  // namespace detail

// Marks the mode as failed. Only the first failure is recorded for the host, and the result says whether this was it.
// `reporter` is the rank that noticed the failure, and `add_details` fills in the fields that depend on the cause.
template <class AddDetails>
__device__ bool fail(const Context& context, FailureSignal failure_signal, int reporter, AddDetails add_details) {
  if (!lanes_where(lane() == 0 && detail::set_failed(context))) return false;
  if (lane() == 0) {
    Failure& failure = *context.failure;
    failure.reporter = reporter;
    failure.rank_block = failure_signal.rank_block;
    failure.ranks = failure_signal.ranks;
    failure.ours = context.signature;
    add_details(failure);
    // The host reads the record as soon as it sees the cause, so the other fields must be there first.
    fence_release();
    store_relaxed(reinterpret_cast<uint32_t*>(&failure.cause), uint32_t(failure_signal.cause));
  }
  return true;
}

__device__ __noinline__ inline void fail(const Context& context, FailureSignal failure_signal, int reporter) {
  fail(context, failure_signal, reporter, [](Failure&) {});
}

// Fails and signals all peers. This is for failures that they cannot detect themselves, and saves them from waiting
// until their own time-out. `rows` and `output_rows` describe an overflow.
__device__ __noinline__ inline void fail_and_tell(const Context& context, FailureSignal failure_signal, int rows = 0,
                                                  int output_rows = 0) {
  const Group& group = context.group;
  if (!fail(context, failure_signal, group.rank(),
            [&](Failure& failure) { failure.rows = rows, failure.output_rows = output_rows; }))
    return;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    signal(group, context.health->peer_failures, rank_block, peers_in(group, rank_block), failure_signal.pack());
  }
}

// Fails because the ranks in `others` made a different call; `peer_header` is the call header of the first of them.
// Peers need no signal: if any two ranks differ, then every rank differs from some rank and detects that itself.
__device__ __noinline__ inline void fail_by_mismatch(const Context& context, int rank_block, RankSet others,
                                                     const CallHeader& peer_header) {
  fail(context, {Cause::kMismatch, others, rank_block}, context.group.rank(),
       [&](Failure& failure) { failure.theirs = peer_header.signature; });
}

// Tells the host of an invalid value in an input tensor, without failing the mode. Any single thread may call this.
//
// There is room for one record, and later reports are dropped until the host has read it. A compare-and-swap on a
// counter in device memory selects the one thread that writes, which avoids an atomic on host memory.
__device__ __noinline__ inline void report_bad_input(const Context& context, BadInput entry) {
  Progress& progress = context.group.own->progress;
  store_relaxed(&progress.bad_input_call, progress.calls + 1);
  BadInputRecord& record = context.status->bad_input;
  const uint32_t read = load_relaxed(&record.read);
  if (atomicCAS(&progress.bad_inputs, read, read + 1) != read) return;
  record.entry = entry;
  fence_release();  // The host reads the record as soon as it sees its number, so the entry must be there first.
  store_relaxed(&record.written, read + 1);
}

// Sets every bit of rows [begin, end) of a contiguous matrix, which reads as NaN in a float type and as -1 in a signed
// integer type. Called by a whole block.
__device__ __noinline__ inline void fill_with_ones(Matrix matrix, int begin, int end) {
  const int64_t words = int64_t{end - begin} * matrix.words();
#pragma unroll 1
  for (int64_t word = threadIdx.x; word < words; word += blockDim.x) matrix.row<uint32_t>(begin)[word] = ~0u;
}

// Views an int32 array as a matrix. A null array gives a matrix with empty rows.
__device__ inline Matrix as_matrix(int32_t* values, int columns = 1) {
  return {reinterpret_cast<byte*>(values), columns * kWordBytes, kWordBytes, values ? columns * kWordBytes : 0};
}

// Poisons the first `rows` rows of each tensor in `out`. Called by a whole block.
__device__ inline void poison(const Payload& out, int rows) {
  fill_with_ones(out.rows, 0, rows);
  fill_with_ones(out.indices, 0, rows);
  fill_with_ones(out.weights, 0, rows);
  fill_with_ones(out.scales, 0, rows);
}

}  // namespace deep_ep
