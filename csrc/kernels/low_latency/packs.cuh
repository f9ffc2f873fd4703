// The part of the low-latency kernels that runs only across nodes. Everything that a call has for one rank lies
// together in a pack, which for a remote rank is written to the staging area and crosses the network in one put:
//
//   - In a dispatch, a pack is the used part of a segment. It has only the messages for its target, in token order, and
//     a table that gives each token's message (layout/region.hpp).
//   - In a combine, a pack is all rows for one owner. The owner's dispatch numbered its pairs by target rank, so these
//     rows have consecutive return rows. The handle keeps each (token, column)'s number.
//
// Blocks and warps each write a part of a pack, and the one that finishes the last part makes the put. Where a put is
// a copy by the warp that makes it (Topology::puts_are_copies), each row is put on its own instead.
#pragma once

#include "device/claim.cuh"
#include "device/copy.cuh"
#include "kernels/low_latency/control_warp.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// Counts one of the `parts` of the pack for `target` as written. If it was the last, this puts the pack's `bytes`.
// Called by a whole warp.
__device__ inline void finish_part(const Exchange& p, const LowLatencyCall& call, int target, unsigned parts, void* to,
                                   const void* from, size_t bytes) {
  if (is_last_written(&link_control(p.context.group).packed[target], parts))
    put_counted(p, call.number, target, to, from, bytes);
}

// The size and place of the pack for each rank in a dispatch. It lives in shared memory, and every block works it out
// from the expert ids, so that no block waits for another. All worker warps call its functions together.
struct PackTable {
  uint32_t messages[kMaxRanks];  // This rank's tokens that go to each rank.
  uint32_t earlier[kMaxRanks];   // Those of them before the token that the block is sending.
  uint32_t pairs[kMaxRanks];     // The pairs for all lower ranks. Before sum_over_ranks, those for the rank itself.
  size_t offsets[kMaxRanks];     // Where a remote rank's pack starts in the staging area.

  __device__ void fill(const Exchange& p) {
    for (int rank = threadIdx.x; rank < p.ranks; rank += workers() * kWarpSize)
      messages[rank] = earlier[rank] = pairs[rank] = 0;
    ControlChannel::sync_workers();
    visit_ranks(p, 0, p.tokens,
                [&](int rank, int columns) { atomicAdd(&messages[rank], 1), atomicAdd(&pairs[rank], columns); });
    if (warp() == 0) sum_over_ranks(p);
    ControlChannel::sync_workers();
  }

  // Adds the tokens of [begin, end) to `earlier`.
  __device__ void advance(const Exchange& p, unsigned begin, unsigned end) {
    visit_ranks(p, begin, end, [&](int rank, int) { atomicAdd(&earlier[rank], 1); });
  }

 private:
  // For each of these tokens and each rank that it goes to, one thread calls `visit(rank, columns)` with the number of
  // the token's columns that name that rank. The workers then synchronize.
  template <class Visit>
  __device__ static void visit_ranks(const Exchange& p, unsigned begin, unsigned end, Visit visit) {
#pragma unroll 4
    for (unsigned token = begin + warp(); token < end; token += workers()) {
      const int64_t id = column_id(p, token);
      const int rank = is_expert(p, id) ? int(unsigned(id) / p.local_experts) : -1;
      const unsigned columns = __match_any_sync(kAllLanes, rank);
      if (rank >= 0 && lane() == lowest_bit(columns)) visit(rank, __popc(columns));
    }
    ControlChannel::sync_workers();
  }

  __device__ void sum_over_ranks(const Exchange& p) {
    const Group& group = p.context.group;
    int pairs_before = 0, messages_before = 0, packs_before = 0;
    const auto before_lane = [](int& total, int own) {
      const int through = total + inclusive_sum(own);
      total = from_lane(kWarpSize - 1, through);
      return through - own;
    };
#pragma unroll 1
    for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
      const int rank = lane_rank(rank_block);
      const bool exists = rank < p.ranks, is_staged = exists && !group.is_mapped(rank);
      pairs[rank] = before_lane(pairs_before, exists ? pairs[rank] : 0);
      offsets[rank] = p.region.pack_bytes(p.tokens, before_lane(messages_before, is_staged ? messages[rank] : 0),
                                          before_lane(packs_before, is_staged));
    }
  }
};

}  // namespace detail

// The Delivery across nodes (see fixed_places.cuh).
struct Packs {
  // The parts of a pack are its messages and its routing.
  class TokenSink {
   public:
    __device__ explicit TokenSink(const LowLatencyDispatchParams& p) { table().fill(p); }

    __device__ int32_t* segment(const Exchange& p, const LowLatencyCall& call, int target) const {
      const Group& group = p.context.group;
      if (group.is_mapped(target)) return group.at(target, p.region.counts(call.phase, group.rank()));
      return reinterpret_cast<int32_t*>(p.region.staged(call.phase) + table().offsets[target]);
    }

    __device__ void note_pair(const Exchange& p, int target, unsigned at, unsigned pair) const {
      p.returns->return_rows(p.shape)[at] = table().pairs[target] + pair;
    }

    __device__ void finish_routing(const Exchange& p, const LowLatencyCall& call, int target) const {
      if (threadIdx.x == 0) p.region.first_return_row(segment(p, call, target)) = table().pairs[target];
      if (p.context.group.is_mapped(target)) return;
      ControlChannel::sync_workers();  // All workers must have written the routing before it is counted.
      if (warp() == 0) finish_part(p, call, target);
    }

    // One block takes all chunks of a token, so that a message is one part.
    __device__ static unsigned chunks_per_step(const Exchange& p) { return p.send_chunking.chunks_per_row; }

    __device__ void begin_step(const Exchange& p, unsigned token) {
      ControlChannel::sync_workers();  // All workers must be done with the previous token's numbers.
      table().advance(p, token_, token);
      token_ = token;
    }

    __device__ byte* message(const Exchange& p, const LowLatencyCall& call, int target, unsigned /*token*/) const {
      return p.region.packed_message(segment(p, call, target), p.tokens, table().earlier[target]);
    }

    // The token's remote targets are distributed over the warps round-robin.
    __device__ void finish_step(const Exchange& p, const LowLatencyCall& call, const GroupSet& ranks) const {
      for_each_target(p, call, ranks, threadIdx.x == 0, [&](int target) {
        p.region.message_numbers(segment(p, call, target))[token_] = table().earlier[target];
      });
      ControlChannel::sync_workers();  // The whole message must be written before it is counted.
      int remote = 0;
      for_each_target(p, call, ranks, true, [&](int target) {
        if (!p.context.group.is_mapped(target) && remote++ % workers() == warp()) finish_message(p, call, target);
      });
    }

   private:
    __device__ static detail::PackTable& table() {
      __shared__ detail::PackTable table;
      return table;
    }

    __device__ void finish_message(const Exchange& p, const LowLatencyCall& call, int target) const {
      if (const Group& group = p.context.group; group.topology.puts_are_copies) {
        byte* to =
            p.region.packed_message(p.region.counts(call.phase, group.rank()), p.tokens, table().earlier[target]);
        put_counted(p, call.number, target, to, message(p, call, target, token_), p.region.pack_bytes(0, 1, 0));
      }
      finish_part(p, call, target);
    }

    __device__ void finish_part(const Exchange& p, const LowLatencyCall& call, int target) const {
      const unsigned messages = table().messages[target];
      detail::finish_part(p, call, target, messages + 1, p.region.counts(call.phase, p.context.group.rank()),
                          segment(p, call, target),
                          p.region.pack_bytes(p.tokens, p.context.group.topology.puts_are_copies ? 0 : messages));
    }

    unsigned token_ = 0;  // The token up to which PackTable::earlier has counted.
  };

  // A warp may read a segment before it knows that the source is accepted. Clamping keeps stale numbers inside it.
  __device__ static const byte* received_message(const Exchange& p, int phase, int source, unsigned token,
                                                 unsigned tokens) {
    int32_t* segment = p.region.counts(phase, source);
    const unsigned capacity = p.shape.capacity, number = p.region.message_numbers(segment)[token];
    return p.region.packed_message(segment, min(tokens, capacity), min(number, capacity - 1));
  }

  __device__ static unsigned return_row(const Exchange& p, int phase, int source, unsigned /*token*/,
                                        const RoutingRecord& record) {
    return p.region.first_return_row(p.region.counts(phase, source)) + record.pair;
  }

  template <class PairsBefore>
  __device__ static void note_sources(const Exchange& p, PairsBefore pairs_before) {
    for (int source = warp(); source <= p.ranks; source += workers()) {
      const unsigned start = pairs_before(source);
      if (lane() == 0) p.returns->starts(p.shape)[source] = start;
    }
  }

  // The host makes each chunk a whole row, and a row is one part. Pair i of the return list has row i of the staging
  // area.
  //
  // A rank with hot experts can have more rows than the staging area holds. The pairs from `packed_rows` on therefore
  // travel one by one, through the rest of the area. With W worker warps in all shares, warp w owns rows w, w + W and
  // so on of that rest.
  class RowSink {
   public:
    __device__ explicit RowSink(Share share) : share_(share) {}

    __device__ void send(const LowLatencyCombineParams& p, const LowLatencyCall& call, unsigned index,
                         ReturnList::Pair pair, const byte* row, RowChunk&) {
      const Region& region = p.region;
      const int target = pair.source;
      if (const Group& group = p.context.group; group.is_mapped(target))
        return copy_vectors(group.at(target, region.return_row(call.phase, pair.index)), row, region.row_bytes);
      if (index >= p.packed_rows) return send_alone(p, call, pair, row);

      const uint32_t* starts = p.returns->starts(p.shape);
      const bool is_alone = p.context.group.topology.puts_are_copies;
      const unsigned begin = is_alone ? index : starts[target],
                     rows = is_alone ? 1 : min(starts[target + 1], p.packed_rows) - begin;
      copy_vectors(region.staged_row(call.phase, index), row, region.row_bytes);
      detail::finish_part(p, call, target, rows, region.return_row(call.phase, pair.index - (index - begin)),
                          region.staged_row(call.phase, begin), size_t{rows} * region.row_bytes);
    }

   private:
    __device__ void send_alone(const LowLatencyCombineParams& p, const LowLatencyCall& call, ReturnList::Pair pair,
                               const byte* row) {
      if (rows_used_ == p.staged_rows_per_warp) {
        network::quiet();  // Earlier puts must have read this warp's rows before they are overwritten.
        rows_used_ = 0;
      }
      const unsigned own_row = rows_used_++ * share_.count * workers() + first_warp_item(share_);
      byte* staged = p.region.staged_row(call.phase, p.packed_rows + own_row);
      copy_vectors(staged, row, p.region.row_bytes);
      put_counted(p, call.number, pair.source, p.region.return_row(call.phase, pair.index), staged, p.region.row_bytes);
    }

    Share share_;
    unsigned rows_used_ = 0;  // How many of this warp's own rows a put may still be reading.
  };

  // A column that named no expert in the dispatch has no return row. Clamping keeps its stale number inside the phase.
  class ReturnRows {
   public:
    __device__ ReturnRows(const Exchange& p, unsigned token) {
      if (token < p.tokens && lane() < p.topk)
        row_ = min(p.returns->return_rows(p.shape)[token * p.topk + lane()], p.shape.capacity * p.topk - 1);
    }
    __device__ void start(const Exchange& p, int phase, unsigned offset) {
      first_ = p.region.return_row(phase, 0) + offset;
    }
    __device__ const byte* next(const Exchange& p, int column) const {
      return first_ + size_t{from_lane(column, row_)} * p.region.row_bytes;
    }

   private:
    unsigned row_ = 0;  // The return row of this lane's column.
    const byte* first_;
  };
};

}  // namespace deep_ep
