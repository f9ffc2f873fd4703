// The descriptors that the warps of a combine warp group pass to each other. The loader gives the reducers a Term with
// each pipeline stage, and across nodes the reducers give the network warps a Sum for each result.
#pragma once

#include "layout/ranks.hpp"

namespace deep_ep {

// Across nodes only. Identifies a result of the reducers. It is either this node's sum for a chunk from the source of
// one link, or the total over all nodes for a chunk of this rank's own tokens.
struct Sum {
  // Special values of `link`. kTotal marks a total, and kNoMore tells a network warp to exit. kOfRank marks a rank's
  // sum, also on one node, and `place` is then its stage.
  static constexpr uint8_t kOfRank = 0xfd, kTotal = 0xfe, kNoMore = 0xff;

  uint8_t link;
  uint8_t run_length;  // The number of sums in its run, or of totals in its span.
  unsigned place;      // In the link (layout/links.hpp). For this rank's own tokens, it is the chunk index.
};

// Describes one pipeline stage. A sum consists of one or more consecutive terms, and the last of them says where the
// result goes.
struct Term {
  // What the stage holds. kNothing stands in for the rows of a chunk that has none, and kStop tells the reducers to
  // exit. From kInStage on, the stage holds only the weights, and the row is in another stage (see in_stage).
  enum Kind : uint8_t { kNothing, kStop, kRow, kRowAndWeights, kInStage };

  unsigned chunk_index;  // Counted over the entries of this rank's ring, or for a total over this rank's tokens.
  union {
    RankSet next_senders;  // The local ranks that send rows for the next chunk in the same ring slot.
    float factor;          // In a rank's sum instead: what the row is multiplied by.
  };
  Kind kind;
  bool last;  // Whether this term completes its sum.
  // The fields of the Sum. They are stored separately so that a Term fits in a stage's header.
  uint8_t link, run_length;
  unsigned place;

  __device__ static Term of(unsigned chunk_index, RankSet next_senders, Kind kind, bool last, const Sum& sum) {
    return {chunk_index, {next_senders}, kind, last, sum.link, sum.run_length, sum.place};
  }
  __device__ static Kind in_stage(int stage) { return Kind(kInStage + stage); }
  // A term of a rank's sum (rank_sum.cuh), which goes to `stage`.
  __device__ static Term of_rank_sum(Kind kind, float factor, bool last, int stage) {
    Term term{0, {}, kind, last, Sum::kOfRank, 0, unsigned(stage)};
    term.factor = factor;
    return term;
  }

  __device__ bool is_of_rank_sum() const { return link == Sum::kOfRank; }
  __device__ Sum sum() const { return {link, run_length, place}; }
};

}  // namespace deep_ep
