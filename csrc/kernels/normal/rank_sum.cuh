// For the Summed placement of combine_kernel: how a rank adds up its own rows for a token, before that sum travels.
//
// One warp would be slow to add rows, and code of its own for that would not fit in the instruction cache. So the
// reducers do it. The producer or loader that has the token pushes the rows into a warp group's pipeline, and the
// reducers round their sum into a stage instead of global memory:
//
//   - A producer gets the sum in its own stage, and sends it from there like a single row.
//   - A loader gets it in the spare stage of its warp group, and then names that stage as a term of the token's total.
//
// Reducers never wait for a peer, and no warp does so while it writes to a pipeline. So this adds no way to deadlock.
#pragma once

#include "device/pipeline.cuh"
#include "device/sum.cuh"
#include "kernels/normal/placement.cuh"
#include "kernels/normal/term.cuh"

namespace deep_ep {

// With the Summed placement, producers write to the pipelines too.
template <class Placement>
using TermPipeline = Pipeline<Term, Placement::kSummed>;

namespace detail {

// The body of push_rank_sum below. Producers and loaders share one copy, to save room in the instruction cache.
__device__ __noinline__ inline void push_rank_sum(PipelineLayout layout, RankSet columns, const byte* chunk,
                                                  float factor, int bytes, int stage) {
  TermPipeline<Summed> pipeline(layout);
  pipeline.begin_writing();
#pragma unroll 1
  for (bool is_loaded = stage != layout.end; columns.any(); is_loaded = false) {
    const int column = pop(columns);
    const byte* from = from_lane(column, chunk);
    const Term term = Term::of_rank_sum(is_loaded ? Term::in_stage(stage) : Term::kRow, from_lane(column, factor),
                                        !columns.any(), stage);
    pipeline.push(term, [&](byte* to, Barrier& landed) {
      is_loaded ? arrive_without_copy(landed) : copy_in(to, from, bytes, Cache::stream(), landed);
    });
  }
  pipeline.end_writing();
}

// The same for a token of a routing map, which can have more rows than a warp has lanes. It applies no factors.
__device__ __noinline__ inline void push_long_rank_sum(const CombineParams& p, PipelineLayout layout, int token_row,
                                                       int chunk_in_row, int stage) {
  const int32_t* rows = p.source_metadata.metadata_of(token_row) + SourceMetadata::kLeadingColumns;
  TermPipeline<Summed> pipeline(layout);
  pipeline.begin_writing();
  bool is_last = false;
#pragma unroll 1
  for (int i = 0; !is_last; ++i) {
    const bool is_loaded = i == 0 && stage != layout.end;
    const byte* from = p.in.rows.row(rows[i]) + p.packet.offset_in_row(chunk_in_row);
    is_last = i + 1 == p.source_metadata.topk || rows[i + 1] < 0;
    const Term term = Term::of_rank_sum(is_loaded ? Term::in_stage(stage) : Term::kRow, 1, is_last, stage);
    pipeline.push(term, [&](byte* to, Barrier& landed) {
      is_loaded ? arrive_without_copy(landed)
                : copy_in(to, from, p.packet.bytes_of_row(chunk_in_row), Cache::stream(), landed);
    });
  }
  pipeline.end_writing();
}

}  // namespace detail

// Pushes one chunk of each of `rows` as the terms of a sum that goes to `stage`. A producer's stage already holds
// the first of them, and a spare stage does not. Called by a whole warp.
__device__ inline void push_rank_sum(const CombineParams& p, const TermPipeline<Summed>& pipeline,
                                     const Summed::Rows& rows, int token_row, int chunk_in_row, int stage) {
  if (rows.columns.bits == kAllLanes && p.source_metadata.topk > kWarpSize)
    return detail::push_long_rank_sum(p, pipeline.layout(), token_row, chunk_in_row, stage);
  detail::push_rank_sum(pipeline.layout(), rows.columns, rows.row + p.packet.offset_in_row(chunk_in_row), rows.factor,
                        p.packet.bytes_of_row(chunk_in_row), stage);
}

// A producer's stage, in which it can also get a sum.
class SummingStage : public Stage {
 public:
  // Prepares the stages of all producers. Called by the whole block, which must then pass a __syncthreads.
  __device__ static void init(const CombineParams& p) {
    if (threadIdx.x < p.roles.producers) summed(p, threadIdx.x).init(p.roles.reducers * kWarpSize);
  }

  __device__ SummingStage(const CombineParams& p, int index) : Stage(p.stages, index), index_(index) {}

  // Starts to fill the stage with the packet for one chunk of the token that has the compact row `token_row`.
  __device__ void start_sum(const CombineParams& p, const Summed::Rows& rows, int token_row, int chunk_in_row) {
    rows.any() ? load_row_and_weights(p.packet, rows.first(p), p.in.weights, token_row, chunk_in_row) : clear(p.packet);
  }

  // Waits until the packet is complete.
  __device__ void finish_sum(const CombineParams& p, TermPipeline<Summed>& pipeline, const Summed::Rows& rows,
                             int token_row, int chunk_in_row) {
    if (!rows.any()) return;
    await_load();
    if (!rows.needs_adding(p)) return;
    push_rank_sum(p, pipeline, rows, token_row, chunk_in_row, index_);
    summed(p, index_).wait(parity_);
    parity_ ^= 1;
  }

  // The barrier that completes when all reducers have stored their part of the sum in a producer's stage.
  __device__ static Barrier& summed(const CombineParams& p, int stage) {
    return reinterpret_cast<Barrier*>(shared_memory() + p.stages.header_at(stage))[1];
  }

 private:
  int index_;
  unsigned parity_ = 0;
};

// Stores a reducer's part of a rank's sum in `stage`, from this lane's byte `start` on. Called by a whole warp. Only
// this warp reads those bytes of a spare stage again, so only a producer needs to be told.
template <class T, int kVectors>
__device__ void store_rank_sum(const CombineParams& p, int stage, int start, const VectorSum<T> (&sums)[kVectors]) {
  __syncwarp();  // All lanes must have read the row that the stage holds.
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int at = start + i * kWarpSize * kVectorBytes;
    if (at < p.packet.chunk_bytes)
      *reinterpret_cast<uint4*>(shared_memory() + p.stages.data_at(stage) + at) = sums[i].rounded();
  }
  finish_shared_writes();
  if (stage < p.roles.producers) SummingStage::summed(p, stage).arrive();
}

}  // namespace deep_ep
