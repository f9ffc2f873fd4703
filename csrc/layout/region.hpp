// The layout of the low-latency region: the `num_rdma_bytes` of the window, which callers can also access as a tensor.
//
//   | LowLatencyState | phase 0 | phase 1 | phase 2 |
//
// Call n, whether a dispatch or a combine, writes into phase n mod 3 of its targets' regions.
// kernels/low_latency/send.cuh explains why three phases are enough. A phase holds:
//
//   in a dispatch:  | segment of source 0 | segment of source 1 | ...
//                   where each segment is | counts | routing records | one message for each token |
//   in a combine:   one row for each (token, top-k column)
//
// Where phases and segments start depends only on the region's size and the number of ranks, so the capacity may change
// from one call to the next.
//
// The source of a network put must lie in the window. Across nodes each phase therefore also has a staging area, a send
// buffer outside the region that holds:
//
//   in a dispatch:  | counts and routing records for rank 0 | for rank 1 | ... | this rank's messages |
//   in a combine:   as many rows as fit
#pragma once

#include <algorithm>

#include "layout/control.hpp"

namespace deep_ep {

constexpr int kPhases = 3;
constexpr int kMaxTopk = kWarpSize;  // Lane k of a warp handles top-k column k.
constexpr int kScaleGroup = 128;     // The number of channels that share an FP8 scale.

// The start of the region, with all the state that must stay consistent between ranks. It is all zeros before the first
// call, so zeroing the region on every rank resets low-latency mode.
struct LowLatencyState {
  // Size hints count only this much for the state. The window adds whatever more it takes across nodes.
  static constexpr int kHintedBytes = 8192;
  static constexpr int kBytes = kRankBlocks * kHintedBytes;
  // Request ids wrap around at this value. A request id links a send to its own receive.
  static constexpr int kRequests = 128;

  // The network can deliver a later send before an earlier one, so across nodes each phase has its own flags.
  static constexpr int kFlagPhases = kAcrossNodes ? kPhases : 1;
  // The high bits of a flag hold the call number of the source's latest complete send to this rank. This many low bits
  // count the increments of a send that is still arriving. See kernels/low_latency/flags.cuh.
  static constexpr int kCountBits = 24;

  struct RankBlock {
    Flags sent[kFlagPhases];   // Written by each source, and polled by this rank.
    Flags added[kFlagPhases];  // The total that this rank has added to its flag on each remote rank.
    CallHeader header[kPhases][kWarpSize];
  };

  Health health;
  uint64_t calls;                         // The call number of this rank's latest send.
  uint64_t decisions[kRankBlocks];        // The ranks whose data the latest receive accepted.
  uint64_t number_by_request[kRequests];  // Each send leaves its call number here for its receive.
  RankBlock rank_blocks[kRankBlocks];     // Last, so that a small group's state fits even the smallest region.

  __host__ __device__ uint64_t* sent(uint64_t call_number, int source) {
    return &rank_blocks[rank_block_of(source)].sent[call_number % kFlagPhases].from[lane_of(source)];
  }
  __host__ __device__ uint64_t* added(uint64_t call_number, int target) {
    return &rank_blocks[rank_block_of(target)].added[call_number % kFlagPhases].from[lane_of(target)];
  }
  __host__ __device__ CallHeader& header(int phase, int source) {
    return rank_blocks[rank_block_of(source)].header[phase][lane_of(source)];
  }
};
static_assert(sizeof(LowLatencyState) <= LowLatencyState::kBytes);

// What a source tells one destination about one (token, top-k column). A column whose expert is on that destination is
// called a pair, and each pair is listed in the destination's ReturnList.
struct alignas(8) RoutingRecord {
  int16_t expert;    // The destination's local expert, or -1 if the column names none of its experts.
  uint16_t ordinal;  // The token's position among the source's tokens for that expert.
  uint32_t pair;     // The index among the source's pairs for this destination, assigned in no particular order.
};

// Whether a dispatch casts to FP8, and the form of its scales: any float, a power of two, or only the exponent byte.
enum class Cast { kNone, kFp8, kFp8PowerOfTwo, kFp8Ue8m0 };

// The sizes and types of a call, which are the same on all ranks.
struct Shape {
  int ranks;
  int capacity;  // The most tokens that one rank may send.
  int hidden;
  Experts experts;
  Element element;
  Cast cast;
};

// Computes addresses in this rank's region and staging areas for one Shape. All ranks have the same layout, so
// Group::at turns such an address into the corresponding one on a peer.
class Region {
 public:
  // A staging area is as large as this many segments, or as one phase if that is smaller.
  static constexpr int kStagedSegments = 32;

  // The size of a region that serves both dispatch and combine at these sizes, with any top-k.
  static size_t bytes_needed(int ranks, int capacity, int hidden, int local_experts) {
    const Region widest(nullptr, LowLatencyState::kBytes, nullptr,
                        {ranks, capacity, hidden, {local_experts, kMaxTopk}});
    const size_t messages = size_t(capacity) * widest.message_stride_, headers = size_t(ranks) * widest.messages_at_;
    const size_t dispatch = headers + ranks * messages, combine = size_t(capacity) * kMaxTopk * widest.row_bytes;
    const size_t staged = kAcrossNodes ? ranks * ceil_div<size_t>(headers + messages, kStagedSegments) : 0;
    return LowLatencyState::kBytes +
           kPhases * round_up<size_t>(std::max({dispatch, combine, staged}), ranks * kLineBytes);
  }

  // The total size of the three staging areas.
  static size_t staging_bytes(size_t region_bytes, int ranks) {
    return kPhases * segment_bytes(region_bytes, ranks) * std::min(ranks, kStagedSegments);
  }

  Region(byte* base, size_t bytes, byte* staging, const Shape& shape)
      : row_bytes(shape.cast == Cast::kNone ? 2 * shape.hidden : shape.hidden),
        scale_words(shape.cast == Cast::kNone
                        ? 0
                        : shape.hidden / kScaleGroup / (shape.cast == Cast::kFp8Ue8m0 ? kWordBytes : 1)),
        records_at_(round_up<int>(sizeof(int32_t) * (shape.experts.per_rank + 1), kLineBytes)),
        messages_at_(records_at_ +
                     round_up<int>(sizeof(RoutingRecord) * shape.capacity * shape.experts.topk, kLineBytes)),
        message_stride_(round_up(row_bytes + scale_words * kWordBytes, kLineBytes)),
        ranks_(shape.ranks),
        segment_bytes_(segment_bytes(bytes, shape.ranks)),
        phase_bytes_(segment_bytes_ * shape.ranks),
        staged_bytes_(staging_bytes(bytes, shape.ranks) / kPhases),
        base_(base),
        staging_(staging) {}

  __host__ __device__ LowLatencyState& state() const { return *reinterpret_cast<LowLatencyState*>(base_); }

  // The source's token count for each local expert, followed by its number of pairs.
  __host__ __device__ int32_t* counts(int phase, int source) const {
    return reinterpret_cast<int32_t*>(segment(phase, source));
  }
  // The address at the same offset as `at` in the next source's segment.
  __host__ __device__ const int32_t* in_next_segment(const int32_t* at) const {
    return reinterpret_cast<const int32_t*>(reinterpret_cast<const byte*>(at) + segment_bytes_);
  }
  // The source's routing records, as [tokens][topk].
  __host__ __device__ RoutingRecord* records(int phase, int source) const {
    return records_after(counts(phase, source));
  }
  __host__ __device__ RoutingRecord* records_after(int32_t* counts) const {
    return reinterpret_cast<RoutingRecord*>(reinterpret_cast<byte*>(counts) + records_at_);
  }
  // A message is a token's row, followed by its scales if it was cast to FP8.
  __host__ __device__ byte* message(int phase, int source, int token) const {
    return segment(phase, source) + messages_at_ + size_t(token) * message_stride_;
  }
  // Where a combine writes an expert's output row. `index` is token x topk + column.
  __host__ __device__ byte* return_row(int phase, int index) const {
    return segment(phase, 0) + size_t(index) * row_bytes;
  }

  __host__ __device__ int32_t* staged_counts(int phase, int target) const {
    return reinterpret_cast<int32_t*>(staged(phase) + size_t(target) * messages_at_);
  }
  __host__ __device__ byte* staged_message(int phase, int token) const {
    return staged(phase) + size_t(ranks_) * messages_at_ + size_t(token) * message_stride_;
  }
  __host__ __device__ byte* staged_row(int phase, int index) const { return staged(phase) + size_t(index) * row_bytes; }
  size_t staged_rows() const { return staged_bytes_ / row_bytes; }

  // The size of the put that carries a source's counts and routing records.
  __host__ __device__ int routing_bytes(int records) const {
    return round_up<int>(records_at_ + sizeof(RoutingRecord) * records, kVectorBytes);
  }
  __host__ __device__ int message_bytes() const { return row_bytes + scale_words * kWordBytes; }

  int row_bytes;    // The size of a row as it is sent, after any cast.
  int scale_words;  // The number of 32-bit words of scales for each row.

 private:
  static size_t segment_bytes(size_t region_bytes, int ranks) {
    return (region_bytes - LowLatencyState::kBytes) / (kPhases * ranks * kLineBytes) * kLineBytes;
  }

  __host__ __device__ byte* staged(int phase) const { return staging_ + phase * staged_bytes_; }
  __host__ __device__ byte* segment(int phase, int source) const {
    return base_ + LowLatencyState::kBytes + phase * phase_bytes_ + source * segment_bytes_;
  }

  int records_at_, messages_at_, message_stride_, ranks_;
  size_t segment_bytes_, phase_bytes_, staged_bytes_;
  byte *base_, *staging_;
};

// The dense list of rows that a combine must send back. The dispatch receive writes it, and the handle carries it to
// the combine. The pairs follow this struct in memory. If a token names an expert in two columns, its row is listed
// twice.
struct alignas(kVectorBytes) ReturnList {
  struct alignas(8) Pair {
    uint32_t row;         // The row of the dispatch's output, and so of the combine's input.
    uint32_t source : 8;  // The rank that the token came from.
    uint32_t index : 24;  // Its return row on that rank: token x topk + column.
  };

  uint64_t id;       // The dispatch's call number.
  GroupSet sources;  // The ranks whose tokens the dispatch accepted.
  uint32_t count;    // The number of pairs.

  static size_t most_pairs(const Shape& shape) { return size_t(shape.ranks) * shape.capacity * shape.experts.topk; }
  static size_t bytes(const Shape& shape) { return sizeof(ReturnList) + sizeof(Pair) * most_pairs(shape); }

  __host__ __device__ Pair* pairs() { return reinterpret_cast<Pair*>(this + 1); }
};

}  // namespace deep_ep
