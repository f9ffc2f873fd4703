// The low-latency region: `num_rdma_bytes` of the window, which callers can see.
//
//   | Ledger | phase 0 | phase 1 | phase 2 |
//
// Call n, of either kind, writes into phase n mod 3 on its targets. A phase holds
//
//   for a dispatch:  | share of source 0 | share of source 1 | ...      with  | counts | records | messages |  in each
//   for a combine:   a row for each (token, top-k column)
//
// Phases and shares lie where the region's size and the number of ranks put them, so the capacity may vary by call.
//
// A put can only be made from a window. So across nodes each phase also has a staging area, which callers cannot see:
//
//   for a dispatch:  | counts and records for rank 0 | for rank 1 | ... | our messages |
//   for a combine:   as many rows as fit
#pragma once

#include <algorithm>

#include "layout/control.hpp"

namespace deep_ep {

constexpr int kPhases = 3;
constexpr int kMaxTopk = kWarpSize;  // Lane k of a warp looks after column k.
constexpr int kScaleGroup = 128;     // Channels that share an FP8 scale.

// All state that ranks must agree on. All zeros is the state before the first call, so zeroing it everywhere resets.
struct LowLatencyState {
  static constexpr int kHintedBytes = 8192;
  static constexpr int kBytes = kRankBlocks * kHintedBytes;
  static constexpr int kRequests = 128;

  // A flag has the number of a source's latest complete send to us, above a count of the next one's parts (flags.cuh).
  // A network can deliver one send before another, so across nodes each phase has its own flags.
  static constexpr int kFlagPhases = kAcrossNodes ? kPhases : 1;
  static constexpr int kCountBits = 24;

  struct RankBlock {
    Flags sent[kFlagPhases];
    Flags added[kFlagPhases];  // All that we have added to our flag on each remote rank.
    CallHeader header[kPhases][kWarpSize];
  };

  Health health;
  uint64_t calls;
  uint64_t decisions[kRankBlocks];        // Whose data the latest receive took.
  uint64_t number_by_request[kRequests];  // Where a send leaves its call number for its own receive.
  RankBlock rank_blocks[kRankBlocks];     // Last, so that a small group's state lies within even the smallest region.

  __host__ __device__ uint64_t* sent(uint64_t call, int source) {
    return &rank_blocks[rank_block_of(source)].sent[call % kFlagPhases].from[lane_of(source)];
  }
  __host__ __device__ uint64_t* added(uint64_t call, int target) {
    return &rank_blocks[rank_block_of(target)].added[call % kFlagPhases].from[lane_of(target)];
  }
  __host__ __device__ CallHeader& header(int phase, int source) {
    return rank_blocks[rank_block_of(source)].header[phase][lane_of(source)];
  }
};
static_assert(sizeof(LowLatencyState) <= LowLatencyState::kBytes);

// What a source says about one (token, top-k column) to one destination.
struct alignas(8) RoutingRecord {
  int16_t expert;    // Local to the destination, or -1.
  uint16_t ordinal;  // Among the source's tokens for that expert.
  uint32_t pair;     // Among the source's records that have an expert, in no particular order.
};

enum class Cast { kNone, kFp8, kFp8PowerOfTwo, kFp8Ue8m0 };

// The sizes of a call that all ranks share.
struct Shape {
  int ranks;
  int capacity;  // Tokens on each rank.
  int hidden;
  Experts experts;
  Element element;
  Cast cast;
};

class Region {
 public:
  // A staging area has the size of this many shares, or of a phase if that is less.
  static constexpr int kStagedSegments = 32;

  // Serves these sizes at any top-k.
  static size_t bytes_needed(int ranks, int capacity, int hidden, int local_experts) {
    const Region widest(nullptr, LowLatencyState::kBytes, nullptr,
                        {ranks, capacity, hidden, {local_experts, kMaxTopk}});
    const size_t messages = size_t(capacity) * widest.message_stride_, headers = size_t(ranks) * widest.messages_at_;
    const size_t dispatch = headers + ranks * messages, combine = size_t(capacity) * kMaxTopk * widest.row_bytes;
    const size_t staged = kAcrossNodes ? ranks * ceil_div<size_t>(headers + messages, kStagedSegments) : 0;
    return LowLatencyState::kBytes +
           kPhases * round_up<size_t>(std::max({dispatch, combine, staged}), ranks * kLineBytes);
  }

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

  // Tokens for each local expert, and after them the number of pairs.
  __host__ __device__ int32_t* counts(int phase, int source) const {
    return reinterpret_cast<int32_t*>(segment(phase, source));
  }
  // The same place in the next source's share.
  __host__ __device__ const int32_t* in_next_segment(const int32_t* at) const {
    return reinterpret_cast<const int32_t*>(reinterpret_cast<const byte*>(at) + segment_bytes_);
  }
  // [tokens][topk]
  __host__ __device__ RoutingRecord* records(int phase, int source) const {
    return records_after(counts(phase, source));
  }
  __host__ __device__ RoutingRecord* records_after(int32_t* counts) const {
    return reinterpret_cast<RoutingRecord*>(reinterpret_cast<byte*>(counts) + records_at_);
  }
  // | row | scales |
  __host__ __device__ byte* message(int phase, int source, int token) const {
    return segment(phase, source) + messages_at_ + size_t(token) * message_stride_;
  }
  // `slot` is token x topk + column.
  __host__ __device__ byte* returned_row(int phase, int slot) const {
    return segment(phase, 0) + size_t(slot) * row_bytes;
  }

  __host__ __device__ int32_t* staged_counts(int phase, int target) const {
    return reinterpret_cast<int32_t*>(staged(phase) + size_t(target) * messages_at_);
  }
  __host__ __device__ byte* staged_message(int phase, int token) const {
    return staged(phase) + size_t(ranks_) * messages_at_ + size_t(token) * message_stride_;
  }
  __host__ __device__ byte* staged_row(int phase, int index) const { return staged(phase) + size_t(index) * row_bytes; }
  size_t staged_rows() const { return staged_bytes_ / row_bytes; }

  // What a put carries.
  __host__ __device__ int routing_bytes(int records) const {
    return round_up<int>(records_at_ + sizeof(RoutingRecord) * records, kVectorBytes);
  }
  __host__ __device__ int message_bytes() const { return row_bytes + scale_words * kWordBytes; }

  int row_bytes;  // As it travels.
  int scale_words;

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

// What a dispatch leaves for its combine: a dense list of the rows to send back. A row that one token names in two
// columns is in it twice.
struct alignas(kVectorBytes) ReturnList {
  struct alignas(8) Entry {
    uint32_t row;
    uint32_t home : 8;
    uint32_t slot : 24;
  };

  uint64_t id;       // The dispatch's call number.
  GroupSet sources;  // Whose tokens it took.
  uint32_t count;

  static size_t most_entries(const Shape& shape) { return size_t(shape.ranks) * shape.capacity * shape.experts.topk; }
  static size_t bytes(const Shape& shape) { return sizeof(ReturnList) + sizeof(Entry) * most_entries(shape); }

  __host__ __device__ Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }
};

}  // namespace deep_ep
