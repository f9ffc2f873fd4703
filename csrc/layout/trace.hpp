// What kernels record about each call while a buffer is traced. deep_ep/tracing/ring.py reads the same layout.
//
//   | TraceRing | CallRecord, Traffic with rank 0, with rank 1, ... | CallRecord, ... |
//
// Each mode has its own ring of records, because only the calls of one mode run in order. The ring is in device memory,
// where a kernel need not wait for its writes. A host thread copies it out.
#pragma once

#include "layout/region.hpp"

namespace deep_ep {

// The two timed parts of a call. A low-latency call sends in its first span and receives in its second. A normal-mode
// call makes its route in the first, if it needs a new one, and moves the rows in the second.
enum Span { kFirstSpan, kSecondSpan, kSpans };

// What one call exchanged with one rank.
struct Traffic {
  float waited_ns;  // The longest that the call has waited for that rank.
  uint32_t rows;    // The rows sent to that rank.
};

// The record of one call. A Traffic for each rank of the group follows it in memory.
struct CallRecord {
  uint64_t start_ns[kSpans], end_ns[kSpans];
  uint64_t call_number;
  uint64_t busiest_expert;  // rows << 32 | local expert, so that an atomic maximum finds the one with most rows.
  float waited_ns[kSpans];  // How long each span waited for its slowest peer.
  uint32_t operation;       // The signature's first word. Its upper half names the layer that made the call, if any.
  uint32_t tokens, row_bytes, failed;
  // The number of local experts and their total rows. Only a call that routes tokens sets them.
  uint32_t experts, expert_rows;

  __host__ __device__ static constexpr size_t bytes(int ranks) { return sizeof(CallRecord) + ranks * sizeof(Traffic); }
  __host__ __device__ Traffic& with(int rank) { return reinterpret_cast<Traffic*>(this + 1)[rank]; }
};

// The header of a ring, which kSlots records follow in memory.
struct alignas(kLineBytes) TraceRing {
  static constexpr int kSlots = 1 << 14;

  // The number of records so far. The next record is kept zeroed, so that any block can add to it at once.
  uint64_t calls;
  // By request id: a low-latency send leaves the number of its record here for the matching receive.
  uint64_t number_by_request[LowLatencyState::kRequests];

  __host__ __device__ CallRecord& record(uint64_t number, int ranks) {
    return *reinterpret_cast<CallRecord*>(reinterpret_cast<byte*>(this + 1) +
                                          number % kSlots * CallRecord::bytes(ranks));
  }
};

}  // namespace deep_ep
