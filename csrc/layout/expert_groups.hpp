// What ElasticBuffer and HybridEPBuffer add to a route: how the received tokens group by expert, and where each came
// from. Buffer uses none of it.
//
// Compact outputs have one row for each received token. Expanded outputs have one row for each of a token's local
// experts, sorted by expert and then by source:
//
//   | expert 0: from source 0, from source 1, ... | padding | expert 1: ... | padding |
//
// A source numbers its tokens for each expert, and sends that ordinal with the token. The token's expanded row is the
// first row of that source and expert, plus the ordinal.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

// One top-k column of a token. An expanded dispatch sends it in place of the expert id. Both fields are -1 if the
// column names no expert.
struct alignas(8) Choice {
  int32_t expert;
  int32_t ordinal;  // The token's position among the source's tokens for that expert.
};

// The size and position of each local expert's rows. The route kernel writes the arrays.
struct ExpertGroups {
  int experts = 0;    // The number of local experts.
  int alignment = 1;  // Each expert's count is padded to a multiple of this.
  bool expanded = false;
  int32_t* counts = nullptr;  // [local experts]: the tokens received, without padding.
  // [local experts]: where each expert's rows end. That includes the padding of earlier experts. It includes the
  // expert's own padding for compact outputs, but not for expanded ones.
  int32_t* prefix = nullptr;
  int32_t* source_prefix = nullptr;  // [ranks]: the compact rows from all sources up to and including this one.
  int32_t* first_rows = nullptr;     // [ranks][local experts]: the first expanded row of each source and expert.
  int32_t* total_counts = nullptr;   // [local experts]: running totals to which `counts` is added, or null.

  __host__ __device__ bool present() const { return counts != nullptr; }
};

// Where each received token came from, and which expanded rows it went to. The arrays have one row for each compact
// row. The dispatch that makes the route writes them, and an expanded combine reads them.
struct SourceMetadata {
  static constexpr int kLeadingColumns = 2;

  // The caller can see and change this array, so a combine checks what it reads. Each row is
  //
  //   | source x capacity + token | source x topk + first local column | expanded row of each column, or -1 |
  //
  // The route of a routing map has a column for each local expert, no `local`, and nothing in the leading columns.
  int32_t* metadata = nullptr;
  bool* local = nullptr;  // [rows][topk]: whether the column's expert is on this rank.
  int topk = 0;
  int capacity = 0;  // The most tokens that a rank may send.

  __host__ __device__ int32_t* metadata_of(int64_t row) const { return metadata + row * (kLeadingColumns + topk); }
  __host__ __device__ bool* local_of(int64_t row) const { return local + row * topk; }
};

}  // namespace deep_ep
