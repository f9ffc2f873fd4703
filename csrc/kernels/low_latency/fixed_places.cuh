// The Delivery template parameter of the low-latency kernels, which says how a row gets into its target's region, and
// where it lies there. On one node it is FixedPlaces. Across nodes it is Packs (packs.cuh), which has the same members.
#pragma once

#include "kernels/low_latency/control_warp.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

// Every target's window is mapped, so worker warps store straight into it. A message's place follows from its token,
// and a return row's from its token and column.
struct FixedPlaces {
  // Where a dispatch's send writes. Every worker warp of a block makes one, and all of them make the same calls.
  class TokenSink {
   public:
    __device__ explicit TokenSink(const LowLatencyDispatchParams&) {}

    // For a router: this rank's segment for `target`, which starts with the counts.
    __device__ int32_t* segment(const Exchange& p, const LowLatencyCall& call, int target) const {
      return p.context.group.at(target, p.region.counts(call.phase, p.context.group.rank()));
    }
    // For a router: called by one thread when it has numbered the pair at position `at` of the expert ids.
    __device__ void note_pair(const Exchange&, int /*target*/, unsigned /*at*/, unsigned /*pair*/) const {}
    // For a router: called when it has written all counts and routing records for `target`.
    __device__ void finish_routing(const Exchange&, const LowLatencyCall&, int /*target*/) const {}

    // For the other shares: the number of consecutive chunks that one block sends in a step.
    __device__ static unsigned chunks_per_step(const Exchange&) { return 1; }
    __device__ void begin_step(const Exchange&, unsigned /*token*/) {}
    __device__ byte* message(const Exchange& p, const LowLatencyCall& call, int target, unsigned token) const {
      return p.context.group.at(target, p.region.message(call.phase, p.context.group.rank(), token));
    }
    __device__ void finish_step(const Exchange&, const LowLatencyCall&, const GroupSet& /*the token's ranks*/) const {}
  };

  // For a dispatch's receive: the message of a token. `tokens` is the number that its source has.
  __device__ static const byte* received_message(const Exchange& p, int phase, int source, unsigned token,
                                                 unsigned /*tokens*/) {
    return p.region.message(phase, source, token);
  }
  // For a dispatch's receive: the return row on its source for the pair in this lane's column.
  __device__ static unsigned return_row(const Exchange& p, int /*phase*/, int /*source*/, unsigned token,
                                        const RoutingRecord&) {
    return token * p.topk + lane();
  }
  // For a dispatch's receive: called by the worker warps of one block. `pairs_before(source)` gives the index in the
  // return list at which a source's pairs begin.
  template <class PairsBefore>
  __device__ static void note_sources(const Exchange&, PairsBefore) {}

  // Where a combine's send writes. Each worker warp has its own, and calls it as a whole warp.
  struct RowSink {
    __device__ explicit RowSink(Share) {}

    // Sends one chunk of `row`, which belongs to `pair`, number `index` of the return list.
    __device__ void send(const LowLatencyCombineParams& p, const LowLatencyCall& call, unsigned /*index*/,
                         ReturnList::Pair pair, const byte* row, RowChunk& chunk) {
      chunk.load(row);
      chunk.store(p.context.group.at(pair.source, p.region.return_row(call.phase, pair.index)));
    }
  };

  // For a combine's receive: steps through the return rows of one token, in column order. A whole warp uses it.
  class ReturnRows {
   public:
    __device__ ReturnRows(const Exchange& p, unsigned token) : token_(token) {}
    // Must come before `next`, which then returns the address `offset` bytes into each row.
    __device__ void start(const Exchange& p, int phase, unsigned offset) {
      next_ = p.region.return_row(phase, token_ * p.topk) + offset;
    }
    __device__ const byte* next(const Exchange& p, int /*column*/) {
      const byte* current = next_;
      next_ += p.region.row_bytes;
      return current;
    }

   private:
    unsigned token_;
    const byte* next_;
  };
};

}  // namespace deep_ep
