// Numbers the set bits of the bitmaps that route_kernel has received (bitmaps.cuh), which gives each token its
// position.
#pragma once

#include "layout/route.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// Copies one source's bitmap for this round into `numbering`, and records how many bits are set before each word. The
// count continues from the previous round. Called by one warp.
__device__ inline void number_bitmap(Numbering& numbering, int source, const uint32_t* bitmap, int round) {
  constexpr int kLast = kBitmapWords - 1;
  int seen = round == 0 ? 0 : numbering.earlier[source][kLast] + __popc(numbering.bits[source][kLast]);
#pragma unroll
  for (int i = 0; i < kBitmapWords / kWarpSize; ++i) {
    const int word = i * kWarpSize + lane();
    const unsigned bits = bitmap[word];
    const int prefix = seen + inclusive_sum(__popc(bits));
    numbering.bits[source][word] = bits;
    numbering.earlier[source][word] = prefix - __popc(bits);
    seen = from_lane(kWarpSize - 1, prefix);
  }
}

// What one source's bitmap says about this lane's token.
struct TokenBit {
  bool is_set;
  int ordinal;  // The number of bits set for earlier tokens, whether or not this token's bit is set.
};

// Returns one word of the bitmap of this lane's source in `rank_block`, and the number of bits set before that word.
__device__ inline uint2 load_word(const Numbering& numbering, int rank_block, int word) {
  return uint2{numbering.bits[lane_rank(rank_block)][word], unsigned(numbering.earlier[lane_rank(rank_block)][word])};
}

// Returns this lane's bit of the word that `source_lane` has loaded. Called by a whole warp.
__device__ inline TokenBit token_bit(uint2 loaded, int source_lane) {
  const unsigned bits = from_lane(source_lane, loaded.x);
  return TokenBit{bool(bits >> lane() & 1), int(from_lane(source_lane, loaded.y)) + bits_below(bits, lane())};
}

}  // namespace deep_ep
