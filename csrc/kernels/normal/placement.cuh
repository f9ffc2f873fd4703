// The Placement template parameters of dispatch_kernel and combine_kernel. A placement says which rows belong to a
// received token, in the outputs of a dispatch and in the input of a combine. Compact has one row for each token, and
// Expanded has one for each of the token's local experts (layout/expert_groups.hpp). Each provides:
//
//   deliver   for dispatch: writes a received chunk from shared memory to the outputs
//   Rows      for combine: iterates over the rows to send back for one token
//
// Mapped is only for a dispatch. It makes expanded rows for tokens that are routed by a map, and not by top-k ids.
// Summed is only for a combine. It reads expanded rows, and sends back their sum as one row.
//
// Everything here is called by a whole warp, unless its comment says otherwise.
#pragma once

#include "device/stage.cuh"
#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// A token that this rank receives in a dispatch.
struct ReceivedToken {
  int row;     // Its row in compact order, even if the outputs are expanded.
  int source;  // The rank that owns it.
  int entry;   // Its entry in the ring that it came through. On one node that is its token index.
};

namespace detail {

// Writes a token's row of the source metadata, if the call asks for it. Lane k handles top-k column k: `is_local` says
// whether that column's expert is on this rank, and `row` is its expanded row or -1.
__device__ inline void write_source_metadata(const DispatchParams& p, const ReceivedToken& received, bool is_local,
                                             int row) {
  const SourceMetadata& source_metadata = p.source_metadata;
  if (!source_metadata.metadata) return;
  int32_t* metadata = source_metadata.metadata_of(received.row);
  const int token = p.route.source_token(received.row, received.entry);
  const int column = lowest_bit(lanes_where(is_local));
  if (lane() < SourceMetadata::kLeadingColumns) {
    metadata[lane()] = lane() == 0 ? received.source * source_metadata.capacity + token
                                   : received.source * source_metadata.topk + column;
  }
  if (lane() < source_metadata.topk) {
    metadata[SourceMetadata::kLeadingColumns + lane()] = row;
    source_metadata.local_of(received.row)[lane()] = is_local;
  }
}

__device__ inline void store_row(const DispatchParams& p, const Stage& stage, int row, int chunk_in_row) {
  copy_out(p.out.rows.row(row) + p.packet.offset_in_row(chunk_in_row), stage.data(),
           p.packet.bytes_of_row(chunk_in_row), Cache::stream());
}

__device__ inline void store_scales(const DispatchParams& p, const Stage& stage, int row) {
  const uint32_t* scales = reinterpret_cast<const uint32_t*>(stage.data() + p.packet.scales_at);
#pragma unroll 1
  for (int word = lane(); word < p.out.scales.words(); word += kWarpSize) p.out.scales.word(row, word) = scales[word];
}

// Returns the top-k weight in column lane() of the packet in `stage`.
__device__ inline float weight_of_lane(const DispatchParams& p, const Stage& stage) {
  return reinterpret_cast<const float*>(stage.data() + p.packet.weights_at)[lane()];
}

// Returns the row of a combine's input that the source metadata names in top-k column lane() of a token, or -1.
// `token_row` is the token's compact row, or -1 if this rank did not receive the token.
__device__ inline int named_row(const CombineParams& p, int token_row) {
  const SourceMetadata& source_metadata = p.source_metadata;
  const bool exists = token_row >= 0 && lane() < source_metadata.topk;
  return exists ? source_metadata.metadata_of(token_row)[SourceMetadata::kLeadingColumns + lane()] : -1;
}

// Whether the input has that row. The caller may have changed the metadata since the dispatch, so a value that is
// neither a row nor -1 is reported. Any single thread may call this.
__device__ inline bool is_input_row(const CombineParams& p, int token_row, int row) {
  if (row < -1 || row >= p.in_rows) report_bad_input(p.context, {BadInput::kNoSuchRow, token_row, p.in_rows, row});
  return row >= 0 && row < p.in_rows;
}

}  // namespace detail

struct Compact {
  static constexpr bool kExpanded = false, kSummed = false;

  // Writes the packet in `stage` to the outputs. Expert ids become local ids, or -1 for the experts of other ranks.
  // Buffer also sets the weights of those columns to 0, while ElasticBuffer (which has `groups`) keeps them.
  __device__ static void deliver(const DispatchParams& p, const Stage& stage, const ReceivedToken& received,
                                 int chunk_in_row) {
    detail::store_row(p, stage, received.row, chunk_in_row);
    if (!p.packet.has_trailer(chunk_in_row)) return;

    bool is_local = false;
    if (lane() < p.experts.topk) {
      const int64_t id = p.experts.read(stage.data() + p.packet.indices_at, lane());
      const uint64_t local_id = uint64_t(id) - p.context.group.rank() * p.experts.per_rank;
      is_local = local_id < p.experts.per_rank;
      p.experts.write(p.out.indices.row(received.row), lane(), is_local ? int(local_id) : -1);
    }
    if (lane() < p.out.weights.words()) {
      p.out.weights.row<float>(received.row)[lane()] =
          is_local || p.groups.present() ? detail::weight_of_lane(p, stage) : 0;
    }
    detail::store_scales(p, stage, received.row);
    detail::write_source_metadata(p, received, is_local, -1);
  }

  // Iterates over the rows that a combine sends back for one token, and gives the part of the slot that each goes to. A
  // compact token has exactly one row.
  class Rows {
   public:
    // Returns the part of a slot that the local rank `sender` writes. A slot has no part for the ring's owner, whose
    // rows are read straight from the input.
    __device__ static int part_of(int sender, int owner) { return sender - (sender > owner); }

    __device__ Rows(const CombineParams&, int row, int part) : row_(row), part_(part) {}

    __device__ bool any() const { return true; }
    __device__ const byte* first(const CombineParams& p) const { return p.in.rows.row(row_); }
    __device__ int part() const { return part_; }
    __device__ bool advance() { return false; }

   private:
    int row_, part_;
  };
};

struct Expanded {
  static constexpr bool kExpanded = true, kSummed = false;

  // Writes the packet in `stage` to the row of each of the token's local experts. Every chunk needs those rows, so in
  // an expanded dispatch every chunk carries the token's choices. The other fields are written only with chunk 0.
  __device__ static void deliver(const DispatchParams& p, const Stage& stage, const ReceivedToken& received,
                                 int chunk_in_row) {
    const Choice* choices = reinterpret_cast<const Choice*>(stage.data() + p.packet.indices_at);
    const Choice choice = lane() < p.experts.topk ? choices[lane()] : Choice{-1};
    const unsigned expert = choice.expert - p.context.group.rank() * p.experts.per_rank;
    const bool is_local = expert < p.experts.per_rank;
    int row = is_local ? p.groups.first_rows[received.source * p.experts.per_rank + expert] + choice.ordinal : -1;
    // A row can be out of range only if a token names an expert twice, which its source reports as bad input.
    if (row >= p.out_rows) row = -1;

    store_rows(p, stage, row, chunk_in_row);
    if (chunk_in_row != 0) return;
    if (row >= 0 && p.out.weights.present()) *p.out.weights.row<float>(row) = detail::weight_of_lane(p, stage);
    detail::write_source_metadata(p, received, is_local, row);
  }

  // Writes the chunk in `stage` to each lane's `row`, unless that is -1. Returns the lanes that have a row.
  __device__ static unsigned store_rows(const DispatchParams& p, const Stage& stage, int row, int chunk_in_row) {
    const unsigned with_row = lanes_where(row >= 0);
#pragma unroll 1
    for (RankSet lanes{with_row}; lanes.any();) {
      const int target = from_lane(pop(lanes), row);
      detail::store_row(p, stage, target, chunk_in_row);
      if (chunk_in_row == 0) detail::store_scales(p, stage, target);
    }
    return with_row;
  }

  // Zeroes the padding rows after each expert's rows. Called by all threads of every block.
  __device__ static void zero_padding(const DispatchParams& p) {
    for (int expert = blockIdx.x; expert < p.experts.per_rank; expert += gridDim.x) {
      const int start = p.groups.first_rows[expert], count = p.groups.counts[expert];
      const int end = min(start + round_up(count, p.groups.alignment), p.out_rows);
      for (int row = start + count + warp(); row < end; row += warps()) {
        for (int i = lane(); i < p.out.rows.row_bytes / kVectorBytes; i += kWarpSize)
          p.out.rows.row<uint4>(row)[i] = {};
        for (int word = lane(); word < p.out.scales.words(); word += kWarpSize) p.out.scales.word(row, word) = 0;
        if (lane() < p.out.weights.words()) p.out.weights.word(row, 0) = 0;
      }
    }
  }

  // Iterates over the rows that a combine sends back for one token. A slot has one part for each top-k column, and a
  // rank's rows take the parts of its own experts' columns in order. So two ranks never write the same part, whatever
  // the metadata holds.
  class Rows {
   public:
    __device__ Rows(const CombineParams& p, int token_row, int) : row_(detail::named_row(p, token_row)) {
      const SourceMetadata& source_metadata = p.source_metadata;
      const RankSet local{
          lanes_where(token_row >= 0 && lane() < source_metadata.topk && source_metadata.local_of(token_row)[lane()])};
      columns_ = {lanes_where(detail::is_input_row(p, token_row, row_))};
      const int count = __popc(columns_.bits), room = __popc(local.bits);
      if (count > room) {
        if (lane() == 0) report_bad_input(p.context, {BadInput::kTooManyRows, token_row, room, count});
        columns_ = {};
      }
      // Keep only as many parts as there are rows to send.
      parts_ = {lanes_where(local.has(lane()) && bits_below(local.bits, lane()) < __popc(columns_.bits))};
    }

    // Returns the parts of the current row and of all rows after it.
    __device__ RankSet parts() const { return parts_; }
    __device__ bool any() const { return columns_.any(); }
    __device__ const byte* first(const CombineParams& p) const {
      return p.in.rows.row(from_lane(lowest_bit(columns_.bits), row_));
    }
    __device__ int part() const { return lowest_bit(parts_.bits); }
    // Moves to the next row, and returns whether there is one.
    __device__ bool advance() { return pop(columns_), pop(parts_), any(); }

   private:
    int row_;          // The row that this lane's column names.
    RankSet columns_;  // The columns whose rows are still to be sent.
    RankSet parts_;    // The parts that they fill.
  };
};

// A token's packet has an ordinal for every expert of the group, or -1 (map.cuh), and a weight for each if there are
// weights. So a token may name any number of experts. Its source metadata lists its rows by expert, padded with -1.
struct Mapped : Expanded {
  __device__ static void deliver(const DispatchParams& p, const Stage& stage, const ReceivedToken& received,
                                 int chunk_in_row) {
    const int experts = p.experts.per_rank, first_expert = p.context.group.rank() * experts;
    const int32_t* ordinals = reinterpret_cast<const int32_t*>(stage.data() + p.packet.indices_at) + first_expert;
    const float* weights = reinterpret_cast<const float*>(stage.data() + p.packet.weights_at) + first_expert;
    int32_t* metadata = p.source_metadata.metadata_of(received.row) + SourceMetadata::kLeadingColumns;
    const bool is_first = chunk_in_row == 0, lists_rows = is_first && p.source_metadata.metadata;
    int listed = 0;
#pragma unroll 1
    for (int expert = lane(); expert - lane() < experts; expert += kWarpSize) {
      const int ordinal = expert < experts ? ordinals[expert] : -1;
      int row = ordinal < 0 ? -1 : p.groups.first_rows[received.source * experts + expert] + ordinal;
      if (row >= p.out_rows) row = -1;  // A dispatch with a handle may ask for fewer rows.
      const unsigned with_row = store_rows(p, stage, row, chunk_in_row);
      if (row >= 0 && is_first && p.out.weights.present()) *p.out.weights.row<float>(row) = weights[expert];
      if (row >= 0 && lists_rows) metadata[listed + bits_below(with_row, lane())] = row;
      listed += __popc(with_row);
    }
#pragma unroll 1
    for (int at = listed + lane(); lists_rows && at < experts; at += kWarpSize) metadata[at] = -1;
  }
};

// As with Compact, a rank sends one row for each token. That row is the sum of the token's expanded rows, each times
// its factor, added in fp32 in column order and then rounded (rank_sum.cuh).
struct Summed {
  static constexpr bool kExpanded = false, kSummed = true;

  // The rows of the sum, with one top-k column in each lane. Rows that do not exist are left out.
  struct Rows {
    RankSet columns;
    const byte* row;  // In this lane's column.
    float factor;

    __device__ Rows(const CombineParams& p, int token_row, int) {
      const int index = detail::named_row(p, token_row);
      const bool exists = unsigned(index) < p.in_rows;
      columns = {lanes_where(exists)};
      row = p.in.rows.row(index);
      factor = exists && p.factors ? p.factors[index] : 1;
    }

    __device__ bool any() const { return columns.any(); }
    __device__ const byte* first(const CombineParams&) const { return from_lane(lowest_bit(columns.bits), row); }
    // Whether there is anything to compute. If not, the sum is first() itself.
    __device__ bool needs_adding(const CombineParams& p) const { return p.factors || __popc(columns.bits) > 1; }
  };

  // Reports the faults in the source metadata. That is kept out of the main loops, which are short of room in the
  // instruction cache. The calling warp is number `index` of `count` that share the work.
  __device__ static void check_metadata(const CombineParams& p, int token_rows, int index, int count) {
    const SourceMetadata& source_metadata = p.source_metadata;
    if (!source_metadata.local) return;  // The metadata of a routing map is not shown to the caller.
#pragma unroll 1
    for (int token_row = index * kWarpSize + lane(); token_row < token_rows; token_row += count * kWarpSize) {
      int rows = 0, room = 0;
#pragma unroll 1
      for (int column = 0; column < source_metadata.topk; ++column) {
        const int row = source_metadata.metadata_of(token_row)[SourceMetadata::kLeadingColumns + column];
        rows += detail::is_input_row(p, token_row, row), room += source_metadata.local_of(token_row)[column];
      }
      if (rows > room) report_bad_input(p.context, {BadInput::kTooManyRows, token_row, room, rows});
    }
    __syncwarp();
  }
};

}  // namespace deep_ep
