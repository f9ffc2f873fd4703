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
#pragma once

#include "layout/window.hpp"

namespace deep_ep {

constexpr int kPhases = 3;
constexpr int kMaxTopk = kWarpSize;  // Lane k of a warp looks after column k.
constexpr int kScaleGroup = 128;     // Channels that share an FP8 scale.

// All state that ranks must agree on. All zeros is the state before the first call, so zeroing it everywhere resets.
struct Ledger {
  static constexpr int kBytes = 8192;
  static constexpr int kTickets = 128;

  Health health;
  Flags sent;  // The number of each source's latest complete send to us.
  uint64_t calls;
  uint64_t verdict;            // Whose data the latest receive took.
  uint64_t tickets[kTickets];  // Where a send leaves its call number for its own receive.
  Hello hello[kPhases][kMaxRanks];
};
static_assert(sizeof(Ledger) <= Ledger::kBytes);

// What a source says about one (token, top-k column) to one destination.
struct alignas(8) Record {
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
  // Serves these sizes at any top-k.
  static size_t bytes_needed(int ranks, int capacity, int hidden, int local_experts) {
    const Region widest(nullptr, Ledger::kBytes, {ranks, capacity, hidden, {local_experts, kMaxTopk}});
    const size_t dispatch = ranks * (widest.messages_at_ + size_t(capacity) * widest.message_stride_);
    const size_t combine = size_t(capacity) * kMaxTopk * widest.row_bytes;
    return Ledger::kBytes + kPhases * round_up<size_t>(dispatch > combine ? dispatch : combine, ranks * kLineBytes);
  }

  Region(byte* base, size_t bytes, const Shape& shape)
      : row_bytes(shape.cast == Cast::kNone ? 2 * shape.hidden : shape.hidden),
        scale_words(shape.cast == Cast::kNone
                        ? 0
                        : shape.hidden / kScaleGroup / (shape.cast == Cast::kFp8Ue8m0 ? kWordBytes : 1)),
        records_at_(round_up<int>(sizeof(int32_t) * (shape.experts.per_rank + 1), kLineBytes)),
        messages_at_(records_at_ + round_up<int>(sizeof(Record) * shape.capacity * shape.experts.topk, kLineBytes)),
        message_stride_(round_up(row_bytes + scale_words * kWordBytes, kLineBytes)),
        share_bytes_((bytes - Ledger::kBytes) / (kPhases * shape.ranks * kLineBytes) * kLineBytes),
        phase_bytes_(share_bytes_ * shape.ranks),
        base_(base) {}

  __host__ __device__ Ledger& ledger() const { return *reinterpret_cast<Ledger*>(base_); }

  // Tokens for each local expert, and after them the number of pairs.
  __host__ __device__ int32_t* counts(int phase, int source) const {
    return reinterpret_cast<int32_t*>(share(phase, source));
  }
  // [tokens][topk]
  __host__ __device__ Record* records(int phase, int source) const {
    return reinterpret_cast<Record*>(share(phase, source) + records_at_);
  }
  // | row | scales |
  __host__ __device__ byte* message(int phase, int source, int token) const {
    return share(phase, source) + messages_at_ + size_t(token) * message_stride_;
  }
  // `slot` is token x topk + column.
  __host__ __device__ byte* returned_row(int phase, int slot) const {
    return share(phase, 0) + size_t(slot) * row_bytes;
  }

  int row_bytes;  // As it travels.
  int scale_words;

 private:
  __host__ __device__ byte* share(int phase, int source) const {
    return base_ + Ledger::kBytes + phase * phase_bytes_ + source * share_bytes_;
  }

  int records_at_, messages_at_, message_stride_;
  size_t share_bytes_, phase_bytes_;
  byte* base_;
};

// What a dispatch leaves for its combine: a dense list of the rows to send back. A row that one token names in two
// columns is in it twice.
struct alignas(kVectorBytes) ReturnList {
  struct alignas(8) Entry {
    uint32_t row;
    uint32_t home : 8;
    uint32_t slot : 24;
  };

  uint64_t id;      // The dispatch's call number.
  RankSet sources;  // Whose tokens it took.
  uint32_t count;

  static size_t most_entries(const Shape& shape) { return size_t(shape.ranks) * shape.capacity * shape.experts.topk; }
  static size_t bytes(const Shape& shape) { return sizeof(ReturnList) + sizeof(Entry) * most_entries(shape); }

  __host__ __device__ Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }
};

}  // namespace deep_ep
