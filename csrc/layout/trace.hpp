// What kernels record about each call while a buffer is traced. tracing/ring.py reads the same layout.
//
//   | TraceRing | CallRecord, Traffic with rank 0, with rank 1, ... | CallRecord, ... |
//
// Each mode has a ring, since the calls of one mode run in order. It is in device memory, where a kernel need not wait
// for what it writes; a host thread copies it out.
#pragma once

#include "layout/region.hpp"

namespace deep_ep {

// A low-latency call sends in its first span and receives in its second. In normal mode the first makes a route, if the
// call does, and the second moves the rows.
enum Span { kFirstSpan, kSecondSpan, kSpans };

struct Traffic {
  float waited_ns;  // The longest that the call has waited for this rank.
  uint32_t rows;    // Sent to it.
};

struct CallRecord {
  uint64_t start_ns[kSpans], end_ns[kSpans];
  uint64_t call_number;
  uint64_t busiest_expert;  // Its rows << 32 | its number on this rank
  float waited_ns[kSpans];  // For the last of the peers.
  uint32_t operation, tokens, row_bytes, failed;
  uint32_t experts, expert_rows;  // On this rank, and the rows of them all. Only where tokens are routed.

  __host__ __device__ static constexpr size_t bytes(int ranks) { return sizeof(CallRecord) + ranks * sizeof(Traffic); }
  __host__ __device__ Traffic& with(int rank) { return reinterpret_cast<Traffic*>(this + 1)[rank]; }
};

struct alignas(kLineBytes) TraceRing {
  static constexpr int kSlots = 1 << 14;

  uint64_t calls;  // Records so far. The next is all zeros, so that any block can add to it.
  uint64_t number_by_request[LowLatencyState::kRequests];  // Where a send leaves the number of its record for its own
                                                           // receive.

  __host__ __device__ CallRecord& record(uint64_t number, int ranks) {
    return *reinterpret_cast<CallRecord*>(reinterpret_cast<byte*>(this + 1) +
                                          number % kSlots * CallRecord::bytes(ranks));
  }
};

}  // namespace deep_ep
