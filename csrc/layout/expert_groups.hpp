// What ElasticBuffer adds to a route: how the received tokens group by expert. For Buffer all of it is absent.
//
// Compact outputs have a row for each received token. Expanded outputs have one for each of its local experts:
//
//   | expert 0: from source 0, from source 1, ... | padding | expert 1: ... | padding |
//
// So a token's row is where its source starts with that expert, plus its ordinal, which the source sends along.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

// Travels in place of an expert id in an expanded dispatch. All bits set is no expert.
struct alignas(8) Choice {
  int32_t expert;
  int32_t ordinal;  // Among the source's tokens for that expert.
};

// The count kernel writes these.
struct ExpertGroups {
  int experts = 0;  // On this rank.
  int alignment = 1;
  bool expanded = false;
  int32_t* counts = nullptr;         // [local experts]
  int32_t* prefix = nullptr;         // [local experts]: where each ends; expanded without its padding, compact with.
  int32_t* source_prefix = nullptr;  // [ranks]: compact rows up to and including each source.
  int32_t* first_rows = nullptr;     // [ranks][local experts], in the expanded outputs.
  int32_t* total_counts = nullptr;   // [local experts], added to; or null

  __host__ __device__ bool present() const { return counts != nullptr; }
};

// One compact row of this for each received token. The first dispatch writes them, and an expanded combine reads them.
struct SourceMetadata {
  static constexpr int kLeadingColumns = 2;

  // | source x capacity + token | source x topk + a local column | expanded row of each column, or -1 |
  int32_t* metadata = nullptr;  // The caller may change it.
  bool* local = nullptr;        // [topk]: whether the column's expert is ours.
  int topk = 0;
  int capacity = 0;  // Tokens on each rank.

  __host__ __device__ int32_t* metadata_of(int64_t row) const { return metadata + row * (kLeadingColumns + topk); }
  __host__ __device__ bool* local_of(int64_t row) const { return local + row * topk; }
};

}  // namespace deep_ep
