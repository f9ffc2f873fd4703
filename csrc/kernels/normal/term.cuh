// What a combine team's gatherer says to its summers about each stage.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

// Across nodes: what a team has added up. That is our node's sum for a unit of one link's source, or else the total of
// all nodes for a unit of our own.
struct Sum {
  static constexpr uint8_t kTotal = 0xfe, kNoMore = 0xff;

  uint8_t link;
  unsigned chunk_index;
};

// A sum is any number of terms. The last is marked, and says what they were for.
struct Term {
  enum Kind : uint8_t { kRow, kRowAndWeights, kNothing, kStop };

  unsigned chunk_index;  // Of our ring; of a total, its own.
  RankSet next_members;  // Of the slot's next unit.
  Kind kind;
  bool last;
  uint8_t link;
  unsigned link_chunk_index;

  __device__ Sum sum() const { return {link, link_chunk_index}; }
  __device__ bool is_from_ring() const { return !kAcrossNodes || link != Sum::kTotal; }
  __device__ bool is_final() const { return !kAcrossNodes || link == Sum::kTotal; }
};

}  // namespace deep_ep
