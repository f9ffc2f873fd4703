// Writes the trace record of a normal-mode call (layout/trace.hpp). A dispatch that makes a new route runs route_kernel
// and then dispatch_kernel, and the two share one record.
#pragma once

#include "kernels/normal/params.hpp"
#include "kernels/trace.cuh"

namespace deep_ep {

// Returns the record of the running call. Any thread of block 0 may call it after open_call, and so may the last block
// in close_call.
__device__ inline CallRecord& current_record(const Context& context) {
  return record_of(context, load_relaxed(&context.trace->calls) - 1);
}

// Opens a record for this kernel, or continues the current one if the kernel directly follows the one that made its
// route. `route` is the call number of that route_kernel, or 0 in route_kernel itself. Called by the first warp of
// block 0. Returns the number of the record.
__device__ inline uint64_t enter_record(const Context& context, uint64_t call_number, uint64_t route, int tokens,
                                        Span span, uint64_t start_ns) {
  const uint64_t calls = load_relaxed(&context.trace->calls);
  // The route may come from another buffer, whose call numbers mean nothing here. So check that the current record is
  // that of this route, and that it has not yet moved its rows.
  const CallRecord& current = record_of(context, calls - 1);
  const bool continues = route != 0 && calls != 0 && current.call_number == route && current.start_ns[kSecondSpan] == 0;
  __syncwarp();  // All lanes must read the record before any of them writes to it.
  const uint64_t number = calls - continues;
  if (!continues) open_record(context, number, call_number, tokens);
  record_of(context, number).start_ns[span] = start_ns ? start_ns : now_ns();
  __syncwarp();  // All lanes must read the counter before lane 0 advances it.
  if (lane() == 0) store_relaxed(&context.trace->calls, number + 1);
  return number;
}

// Records when a span ended and whether the call failed. Called by one thread.
__device__ inline void leave_record(const Context& context, Span span, bool failed) {
  record_end(current_record(context), span, failed);
}

enum class TransferKind { kDispatch, kCombine, kCombineExpanded };

namespace detail {

// Returns the number of tokens that `source` dispatches to `target`.
__device__ inline int rows_between(const Transfer& p, int source, int target) {
  const int32_t* prefix = p.route.rank_prefix + source * p.context.group.size() + target;
  return *prefix - (source == 0 ? 0 : prefix[-p.context.group.size()]);
}

// Returns the number of this rank's expanded rows whose tokens came from `source`.
__device__ inline int expanded_rows_from(const Transfer& p, int source) {
  const int32_t* first = p.groups.first_rows;
  const int experts = p.groups.experts;
  int rows = 0;
#pragma unroll 1
  for (int expert = 0; expert < experts; ++expert) {
    const bool is_last = source == p.context.group.size() - 1;
    const int end = is_last ? first[expert] + p.groups.counts[expert] : first[(source + 1) * experts + expert];
    rows += end - first[source * experts + expert];
  }
  return rows;
}

// Called by one warp, with one lane for each peer.
__device__ inline void record_rows(const Transfer& p, TransferKind kind) {
  const int rank = p.context.group.rank();
  CallRecord& record = current_record(p.context);
  record.row_bytes = p.in.rows.row_bytes + p.in.scales.row_bytes;
#pragma unroll 1
  for (int peer = lane(); peer < p.context.group.size(); peer += kWarpSize) {
    record.with(peer).rows = kind == TransferKind::kDispatch  ? rows_between(p, rank, peer)
                             : kind == TransferKind::kCombine ? rows_between(p, peer, rank)
                                                              : expanded_rows_from(p, peer);
  }
  __syncwarp();
}

}  // namespace detail

// Records the size of a row, and how many rows this rank sends to each peer. All threads of every block call it, and
// one warp does the work.
__device__ inline void record_transfer(const Transfer& p, TransferKind kind) {
  if (blockIdx.x == 0 && warp() == 0) detail::record_rows(p, kind);
}

}  // namespace deep_ep
