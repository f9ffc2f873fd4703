// Fills in a call's trace record, whose layout is in layout/trace.hpp. To disturb the call as little as possible, this
// uses only stores and reductions, which a thread does not wait for.
//
// Most kernels that move tokens are compiled twice, with and without `kTraced`, because even unused tracing code would
// cost them registers and instruction fetches.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "kernels/context.hpp"

namespace deep_ep {

__device__ inline CallRecord& record_of(const Context& context, uint64_t record_number) {
  return context.trace->record(record_number, context.group.size());
}

// Extends a span to the current time, so that it ends with the last caller. Called by one thread.
__device__ inline void record_end(CallRecord& record, Span span, bool failed) {
  atomic_max(&record.end_ns[span], now_ns());
  if (failed) record.failed = true;
}

// Counts one row sent to `target`. Called by one thread.
__device__ inline void record_row(CallRecord& record, int target) { add_to(&record.with(target).rows, 1); }

// Records that a local expert, one of `experts`, received `rows` rows. Called by one thread.
__device__ inline void record_expert(CallRecord& record, int expert, int rows, int experts) {
  atomic_max(&record.busiest_expert, uint64_t(rows) << 32 | expert);
  add_to(&record.expert_rows, rows);
  record.experts = experts;
}

// Writes which call a record describes. It also zeroes the next record, so that any block of the next call can add to
// that one without synchronizing first. Called by one whole warp of the kernel.
__device__ inline void open_record(const Context& context, uint64_t record_number, uint64_t call_number, int tokens) {
  CallRecord& record = record_of(context, record_number);
  record.call_number = call_number, record.operation = context.signature.words[0], record.tokens = tokens;
  uint64_t* next = reinterpret_cast<uint64_t*>(&record_of(context, record_number + 1));
#pragma unroll 1
  for (int i = lane(); i < CallRecord::bytes(context.group.size()) / sizeof(*next); i += kWarpSize) next[i] = 0;
}

// Measures how long a warp waits for its peers at the start of a call; each lane times one rank. All blocks wait for
// the same flags, so only one of them sets `measures`.
class Stopwatch {
 public:
  // If `begins_span` is set, the span starts now. `record_number` is not used until the first poll has returned, so the
  // caller's load of it overlaps with that poll.
  __device__ Stopwatch(const Context& context, bool measures, Span span, uint64_t record_number, bool begins_span)
      : context_(context), span_(span), running_(measures), begins_span_(begins_span), record_number_(record_number) {
    if (running_) start_ns_ = now_ns();
  }

  // Takes the result of one poll and returns it unchanged. A rank that is ready at the first poll counts as no wait.
  __device__ bool observe(bool ready) {
    if (late_) waited_ns_ = now_ns() - start_ns_;
    late_ = running_ && !ready;
    return ready;
  }

  // Writes the time that this lane has waited for `rank` so far. Long waits call it periodically, so that the record of
  // a call that hangs shows which rank it is waiting for.
  __device__ void record_wait(int rank) const {
    if (!running_) return;
    CallRecord& record = record_of(context_, record_number_);
    if (begins_span_) record.start_ns[span_] = start_ns_;
    if (waited_ns_ == 0 || rank >= context_.group.size() || rank == context_.group.rank()) return;
    atomic_max(&record.with(rank).waited_ns, waited_ns_);
    atomic_max(&record.waited_ns[span_], waited_ns_);
  }

  // Ends the wait for one rank block: records it, and prepares the lanes for the next rank block.
  __device__ void finish_rank_block(int rank) { record_wait(rank), waited_ns_ = 0, late_ = false; }

 private:
  const Context& context_;
  Span span_;
  bool running_, begins_span_, late_ = false;
  uint64_t record_number_, start_ns_ = 0;
  float waited_ns_ = 0;
};

// Replaces Stopwatch in waits that are not timed, such as those for a slot, which count as part of the transfer.
struct NoStopwatch {
  __device__ bool observe(bool ready) const { return ready; }
  __device__ void record_wait(int) const {}
};

}  // namespace deep_ep
