// A normal-mode call's record. A dispatch that makes its route is three kernels in a row, which share one.
#pragma once

#include "kernels/normal/params.hpp"
#include "kernels/trace.cuh"

namespace deep_ep {

// By any thread, once the call has been opened.
__device__ inline CallRecord& current_record(const Context& context) {
  return record_of(context, load_relaxed(&context.trace->calls) - 1);
}

// By the first block. `route` is the number of the kernel that began the route in use. Returns that of the record.
__device__ inline uint64_t enter_record(const Context& context, uint64_t kernel, uint64_t route, int tokens, Span span,
                                        uint64_t start_ns) {
  const uint64_t calls = load_relaxed(&context.trace->calls);
  const bool continues = route != 0 && kernel - route <= 2 && calls != 0;
  const uint64_t number = calls - continues;
  if (!continues) open_record(context, number, kernel, tokens);
  if (!continues || span == kSecondSpan) record_of(context, number).start_ns[span] = start_ns ? start_ns : now_ns();
  __syncwarp();
  if (lane() == 0) store_relaxed(&context.trace->calls, number + 1);
  return number;
}

// By one thread.
__device__ inline void leave_record(const Context& context, Span span, bool failed) {
  record_end(current_record(context), span, failed);
}

enum class Way { kOut, kBack, kBackExpanded };

namespace detail {

__device__ inline int rows_between(const Transfer& p, int source, int target) {
  const int32_t* through = p.route.rank_prefix + source * p.context.group.size() + target;
  return *through - (source == 0 ? 0 : through[-p.context.group.size()]);
}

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

__device__ inline void record_rows(const Transfer& p, Way way) {
  const int rank = p.context.group.rank();
  CallRecord& record = current_record(p.context);
  record.row_bytes = p.in.rows.row_bytes + p.in.scales.row_bytes;
#pragma unroll 1
  for (int peer = lane(); peer < p.context.group.size(); peer += kWarpSize) {
    record.with(peer).rows = way == Way::kOut    ? rows_between(p, rank, peer)
                             : way == Way::kBack ? rows_between(p, peer, rank)
                                                 : expanded_rows_from(p, peer);
  }
  __syncwarp();
}

}  // namespace detail

// By every block.
__device__ inline void record_transfer(const Transfer& p, Way way) {
  if (blockIdx.x == 0 && warp() == 0) detail::record_rows(p, way);
}

}  // namespace deep_ep
