// Writing a call's record. Nothing here waits for memory that it has written.
//
// Kernels that move rows are compiled twice, with and without `kTraced`: even unused, this code would cost them
// registers and instruction fetches.
#pragma once

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "kernels/context.hpp"

namespace deep_ep {

// By one thread, as are the next three.
__device__ inline CallRecord& record_of(const Context& context, uint64_t number) {
  return context.trace->record(number, context.group.size());
}

__device__ inline void record_end(CallRecord& record, Span span, bool failed) {
  raise_to(&record.end_ns[span], now_ns());
  if (failed) record.failed = true;
}

__device__ inline void record_row(CallRecord& record, int target) { add_to(&record.with(target).rows, 1); }

__device__ inline void record_expert(CallRecord& record, int expert, int rows, int experts) {
  raise_to(&record.busiest_expert, uint64_t(rows) << 32 | expert);
  add_to(&record.expert_rows, rows);
  record.experts = experts;
}

// Says which call a record is of, and clears the one after it.
__device__ inline void open_record(const Context& context, uint64_t number, uint64_t call_number, int tokens) {
  CallRecord& record = record_of(context, number);
  record.call_number = call_number, record.operation = context.signature.words[0], record.tokens = tokens;
  uint64_t* next = reinterpret_cast<uint64_t*>(&record_of(context, number + 1));
#pragma unroll 1
  for (int i = lane(); i < CallRecord::bytes(context.group.size()) / sizeof(*next); i += kWarpSize) next[i] = 0;
}

// Times a kernel's wait for its peers, a lane for each. All blocks wait alike, so only the first keeps time.
class Stopwatch {
 public:
  // `number` is that of the record. It is not used before the first poll has answered, so its load costs no time.
  __device__ Stopwatch(const Context& context, bool traced, Span span, uint64_t number, bool begins_span)
      : context_(context),
        span_(span),
        running_(traced && blockIdx.x == 0),
        begins_span_(begins_span),
        number_(number) {
    if (running_) start_ns_ = now_ns();
  }

  // Passes on a poll's answer. A rank that is there at the first has not been waited for.
  __device__ bool saw(bool ready) {
    if (late_) waited_ns_ = now_ns() - start_ns_;
    late_ = running_ && !ready;
    return ready;
  }

  // During a long wait too, so that the record of a call that hangs says for whom.
  __device__ void note(int rank) const {
    if (!running_) return;
    CallRecord& record = record_of(context_, number_);
    if (begins_span_) record.start_ns[span_] = start_ns_;
    if (waited_ns_ == 0 || rank >= context_.group.size() || rank == context_.group.rank()) return;
    raise_to(&record.with(rank).waited_ns, waited_ns_);
    raise_to(&record.waited_ns[span_], waited_ns_);
  }

  // After the wait for one band.
  __device__ void lap(int rank) { note(rank), waited_ns_ = 0, late_ = false; }

 private:
  const Context& context_;
  Span span_;
  bool running_, begins_span_, late_ = false;
  uint64_t number_, start_ns_ = 0;
  float waited_ns_ = 0;
};

// For the waits within a transfer, which are part of it.
struct NoStopwatch {
  __device__ bool saw(bool ready) const { return ready; }
  __device__ void note(int) const {}
};

}  // namespace deep_ep
