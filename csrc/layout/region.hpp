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
// Across nodes, all that one rank sends to another is packed, so that it can cross in one put
// (kernels/low_latency/packs.cuh). The return rows are then numbered by the rank that fills them, and a segment is
//
//   | counts | the first return row | each token's message number | routing records | the messages for this rank |
//
// The source of a put must lie in the window. So each phase also has a staging area, a send buffer outside the region
// that holds:
//
//   in a dispatch:  the packs for all remote ranks, one after another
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
  // The `num_rdma_bytes` that serve both dispatch and combine at these sizes, with any top-k.
  static size_t bytes_needed(int ranks, int capacity, int hidden, int local_experts) {
    const size_t row_bytes = 2 * hidden, messages = capacity * round_up<size_t>(row_bytes, kLineBytes);
    const size_t routing = round_up<size_t>(sizeof(int32_t) * (local_experts + 1), kLineBytes) +
                           sizeof(RoutingRecord) * capacity * kMaxTopk;
    const size_t dispatch = ranks * (routing + messages), combine = capacity * kMaxTopk * row_bytes;
    const size_t staged = kAcrossNodes ? ranks * ceil_div<size_t>(ranks * routing + messages, kMaxTopk) : 0;
    return LowLatencyState::kHintedBytes +
           kPhases * round_up<size_t>(std::max({dispatch, combine, staged}), ranks * kLineBytes);
  }

  // The size of the region for a `num_rdma_bytes`. Across nodes the state is larger, and each segment needs a few lines
  // and two bytes for each token more. A token takes at least 384 bytes without them.
  static size_t bytes(size_t rdma_bytes, int ranks) {
    if (!kAcrossNodes) return rdma_bytes;
    return rdma_bytes + LowLatencyState::kBytes - LowLatencyState::kHintedBytes + rdma_bytes / 128 +
           kPhases * ranks * kPackingBytes;
  }

  // The total size of the three staging areas. A token has at most kMaxTopk targets, so the messages of all packs fit
  // in that many segments. bytes_needed makes the routing for all ranks fit in as many again.
  static size_t staging_bytes(size_t region_bytes, int ranks) {
    const size_t segments = segment_bytes(region_bytes, ranks) * std::min(ranks, 2 * kMaxTopk);
    return kPhases * (segments + ranks * kPackingBytes);
  }

  Region(byte* base, size_t bytes, byte* staging, const Shape& shape)
      : row_bytes(shape.cast == Cast::kNone ? 2 * shape.hidden : shape.hidden),
        scale_words(shape.cast == Cast::kNone
                        ? 0
                        : shape.hidden / kScaleGroup / (shape.cast == Cast::kFp8Ue8m0 ? kWordBytes : 1)),
        numbers_at_(sizeof(int32_t) * (shape.experts.per_rank + 1 + kAcrossNodes)),
        records_at_(round_up<int>(numbers_at_ + (kAcrossNodes ? sizeof(uint16_t) * shape.capacity : 0), kLineBytes)),
        messages_at_(records_at_ +
                     round_up<int>(sizeof(RoutingRecord) * shape.capacity * shape.experts.topk, kLineBytes)),
        message_stride_(round_up(row_bytes + scale_words * kWordBytes, kLineBytes)),
        topk_(shape.experts.topk),
        segment_bytes_(segment_bytes(bytes, shape.ranks)),
        phase_bytes_(segment_bytes_ * shape.ranks),
        staged_bytes_(staging_bytes(bytes, shape.ranks) / kPhases),
        base_(base),
        staging_(staging) {}

  // Whether a dispatch and a combine of the shape fit.
  bool holds(const Shape& shape) const {
    const size_t capacity = shape.capacity, messages = capacity * std::min(shape.ranks, topk_);
    return pack_bytes(capacity, capacity) <= segment_bytes_ && capacity * topk_ * 2 * shape.hidden <= phase_bytes_ &&
           (!kAcrossNodes || pack_bytes(capacity, messages, shape.ranks) <= staged_bytes_);
  }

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
  // Where a combine writes an expert's output row. On one node, `index` is token x topk + column.
  __host__ __device__ byte* return_row(int phase, int index) const {
    return segment(phase, 0) + size_t(index) * row_bytes;
  }

  // The functions below are for use across nodes. A `segment` is given by its counts, and may be in a staging area.

  // The return row on the source for its first pair in this segment.
  __host__ __device__ int32_t& first_return_row(int32_t* segment) const {
    return segment[numbers_at_ / kWordBytes - 1];
  }
  // For each token that has a message in the segment, the number of that message.
  __host__ __device__ uint16_t* message_numbers(int32_t* segment) const {
    return reinterpret_cast<uint16_t*>(reinterpret_cast<byte*>(segment) + numbers_at_);
  }
  // The size of `packs` packs with this many messages in all, from a source that has `tokens` tokens.
  __host__ __device__ size_t pack_bytes(unsigned tokens, size_t messages, size_t packs = 1) const {
    return packs * (records_at_ + round_up<unsigned>(sizeof(RoutingRecord) * tokens * topk_, kLineBytes)) +
           messages * message_stride_;
  }
  __host__ __device__ byte* packed_message(int32_t* segment, unsigned tokens, unsigned number) const {
    return reinterpret_cast<byte*>(segment) + pack_bytes(tokens, number);
  }

  __host__ __device__ byte* staged(int phase) const { return staging_ + phase * staged_bytes_; }
  __host__ __device__ byte* staged_row(int phase, int index) const { return staged(phase) + size_t(index) * row_bytes; }
  size_t staged_rows() const { return staged_bytes_ / row_bytes; }

  int row_bytes;    // The size of a row as it is sent, after any cast.
  int scale_words;  // The number of 32-bit words of scales for each row.

 private:
  static constexpr size_t kPackingBytes = 3 * kLineBytes;

  static size_t segment_bytes(size_t region_bytes, int ranks) {
    return (region_bytes - LowLatencyState::kBytes) / (kPhases * ranks * kLineBytes) * kLineBytes;
  }

  __host__ __device__ byte* segment(int phase, int source) const {
    return base_ + LowLatencyState::kBytes + phase * phase_bytes_ + source * segment_bytes_;
  }

  int numbers_at_, records_at_, messages_at_, message_stride_, topk_;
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
    uint32_t index : 24;  // Its return row on that rank.
  };

  uint64_t id;       // The dispatch's call number.
  GroupSet sources;  // The ranks whose tokens the dispatch accepted.
  uint32_t count;    // The number of pairs.

  __host__ __device__ static size_t most_pairs(const Shape& shape) {
    return size_t(shape.ranks) * shape.capacity * shape.experts.topk;
  }
  static size_t bytes(const Shape& shape) {
    const size_t words = kAcrossNodes ? shape.ranks + 1 + size_t(shape.capacity) * shape.experts.topk : 0;
    return sizeof(ReturnList) + sizeof(Pair) * most_pairs(shape) + sizeof(uint32_t) * words;
  }

  __host__ __device__ Pair* pairs() { return reinterpret_cast<Pair*>(this + 1); }

  // Across nodes, two arrays follow the pairs. The first has the index of each source's first pair, and then `count`.
  __host__ __device__ uint32_t* starts(const Shape& shape) {
    return reinterpret_cast<uint32_t*>(pairs() + most_pairs(shape));
  }
  // The second has the return row for each of this rank's own tokens and columns. The dispatch's send writes it.
  __host__ __device__ uint32_t* return_rows(const Shape& shape) { return starts(shape) + shape.ranks + 1; }
};

}  // namespace deep_ep
