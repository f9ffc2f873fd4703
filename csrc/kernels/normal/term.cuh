// The descriptors that the warps of a combine warp group pass to each other. The loader gives the reducers a Term with
// each pipeline stage, and across nodes the reducers give the network warps a Sum for each result.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

// Across nodes only. Identifies a result of the reducers. It is either this node's sum for a chunk from the source of
// one link, or the total over all nodes for a chunk of this rank's own tokens.
struct Sum {
  // Special values of `link`. kTotal marks a total, and kNoMore tells a network warp to exit.
  static constexpr uint8_t kTotal = 0xfe, kNoMore = 0xff;

  uint8_t link;
  unsigned chunk_index;  // Counted over the tokens of the source.
};

// Describes one pipeline stage. A sum consists of one or more consecutive terms, and the last of them says where the
// result goes.
struct Term {
  // What the stage holds. kNothing stands in for the rows of a chunk that has none, and kStop tells the reducers to
  // exit.
  enum Kind : uint8_t { kRow, kRowAndWeights, kNothing, kStop };

  unsigned chunk_index;  // Counted over the entries of this rank's ring, or for a total over this rank's tokens.
  RankSet next_senders;  // The local ranks that send rows for the next chunk in the same ring slot.
  Kind kind;
  bool last;  // Whether this term completes its sum.
  // The fields of the Sum. They are stored separately so that a Term fits in a stage's header.
  uint8_t link;
  unsigned link_chunk_index;

  __device__ Sum sum() const { return {link, link_chunk_index}; }
};

}  // namespace deep_ep
