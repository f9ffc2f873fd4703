// Where a received token's rows are: in a dispatch's outputs, and in a combine's input. The kernels take one of the two
// placements of layout/expert_groups.hpp as a template parameter.
#pragma once

#include "device/stage.cuh"
#include "kernels/failure.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// A token that has come to us.
struct ReceivedToken {
  int row;  // Compact.
  int source;
  int entry;  // In the ring that it came through.
};

namespace detail {

// Each lane brings its column.
__device__ inline void write_source_metadata(const DispatchParams& p, const ReceivedToken& received, bool is_local,
                                             int row) {
  const SourceMetadata& source_metadata = p.source_metadata;
  if (!source_metadata.metadata) return;
  int32_t* metadata = source_metadata.metadata_of(received.row);
  const int token = kAcrossNodes ? p.route.source_tokens[received.row] : received.entry;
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

__device__ inline float weight_in(const DispatchParams& p, const Stage& stage) {
  return reinterpret_cast<const float*>(stage.data() + p.packet.weights_at)[lane()];
}

}  // namespace detail

struct Compact {
  static constexpr bool kExpanded = false;

  // Writes the staged packet to the outputs. Other ranks' experts become -1; for Buffer with weight 0.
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
      p.out.weights.row<float>(received.row)[lane()] = is_local || p.groups.present() ? detail::weight_in(p, stage) : 0;
    }
    detail::store_scales(p, stage, received.row);
    detail::write_source_metadata(p, received, is_local, -1);
  }

  // The rows that a combine returns for one token, and the part of the slot that each goes to.
  class Rows {
   public:
    // A slot has no part for its owner, whose rows are read where they are.
    __device__ static int part_of(int sender, int owner) { return sender - (sender > owner); }

    __device__ Rows(const CombineParams&, int row, int part) : row_(row), part_(part) {}

    __device__ bool any() const { return true; }
    __device__ int row() const { return row_; }
    __device__ int part() const { return part_; }
    __device__ bool advance() { return false; }

   private:
    int row_, part_;
  };
};

struct Expanded {
  static constexpr bool kExpanded = true;

  // Every piece has the choices behind it.
  __device__ static void deliver(const DispatchParams& p, const Stage& stage, const ReceivedToken& received,
                                 int chunk_in_row) {
    const Choice* choices = reinterpret_cast<const Choice*>(stage.data() + p.packet.indices_at);
    const Choice choice = lane() < p.experts.topk ? choices[lane()] : Choice{-1};
    const unsigned expert = choice.expert - p.context.group.rank() * p.experts.per_rank;
    const bool is_local = expert < p.experts.per_rank;
    int row = is_local ? p.groups.first_rows[received.source * p.experts.per_rank + expert] + choice.ordinal : -1;
    if (row >= p.out_rows) row = -1;  // Only if a token names an expert twice, which its source reports.

#pragma unroll 1
    for (RankSet columns{lanes_where(row >= 0)}; columns.any();) {
      const int target = from_lane(pop(columns), row);
      detail::store_row(p, stage, target, chunk_in_row);
      if (chunk_in_row == 0) detail::store_scales(p, stage, target);
    }
    if (chunk_in_row != 0) return;
    if (row >= 0 && p.out.weights.present()) *p.out.weights.row<float>(row) = detail::weight_in(p, stage);
    detail::write_source_metadata(p, received, is_local, row);
  }

  // By every block.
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

  // They are whichever the metadata names now. A slot has a part for each column, and a rank's rows take the parts of
  // its own experts' columns in turn. So ranks cannot collide, whatever the caller has written into the metadata.
  class Rows {
   public:
    // `token_row` is -1 if we have none.
    __device__ Rows(const CombineParams& p, int token_row, int) {
      const SourceMetadata& source_metadata = p.source_metadata;
      const bool exists = token_row >= 0 && lane() < source_metadata.topk;
      row_ = exists ? source_metadata.metadata_of(token_row)[SourceMetadata::kLeadingColumns + lane()] : -1;
      parts_ = {lanes_where(exists && source_metadata.local_of(token_row)[lane()])};
      columns_ = {lanes_where(row_ >= 0 && row_ < p.in_rows)};
      if (row_ < -1 || row_ >= p.in_rows)
        report_bad_input(p.context, {BadInput::kNoSuchRow, token_row, p.in_rows, row_});

      const int count = __popc(columns_.bits), room = __popc(parts_.bits);
      if (count > room) {
        if (lane() == 0) report_bad_input(p.context, {BadInput::kTooManyRows, token_row, room, count});
        columns_ = {};
      }
      parts_.bits = lanes_where(parts_.has(lane()) && bits_below(parts_.bits, lane()) < __popc(columns_.bits));
    }

    __device__ RankSet parts() const { return parts_; }  // That are left.
    __device__ bool any() const { return columns_.any(); }
    __device__ int row() const { return from_lane(lowest_bit(columns_.bits), row_); }
    __device__ int part() const { return lowest_bit(parts_.bits); }
    __device__ bool advance() { return pop(columns_), pop(parts_), any(); }

   private:
    int row_;  // Of this lane's column.
    RankSet columns_, parts_;
  };
};

}  // namespace deep_ep
