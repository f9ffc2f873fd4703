// Makes a route in two kernels of one block each. Between them the host learns how many rows will arrive, and
// allocates.
#pragma once

#include "kernels/normal/handshake.cuh"

namespace deep_ep {

namespace detail {

// Packs the membership matrix into the route, and adds up its columns in `per_rank`.
__device__ inline void list_departures(const CountParams& p, int* per_rank) {
  const int ranks = p.context.peers.size;
  int count = 0;  // For rank `lane()`.
  for (int64_t token = threadIdx.x; token - lane() < p.route.tokens; token += blockDim.x) {
    RankSet members{};
    if (token < p.route.tokens) {
      for (int rank = 0; rank < ranks; ++rank) members.bits |= unsigned{p.membership[token * ranks + rank]} << rank;
      p.route.departures()[token] = {members, -1};
    }
    count += __popc(transpose(members.bits, ranks));
  }
  if (count) atomicAdd(&per_rank[lane()], count);
}

template <class Id>
__device__ void check_expert_ids(const CountParams& p) {
  const Id* ids = reinterpret_cast<const Id*>(p.ids);
  const int experts = p.context.peers.size * p.experts.per_rank;
  const int64_t entries = int64_t{p.route.tokens} * p.experts.topk;
  constexpr int kBatch = 16;  // One block has only its loads in flight to hide the latency of DRAM.
  for (int64_t first = threadIdx.x; first < entries; first += kBatch * kRoutingThreads) {
    int bad = -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Id id = ids[min(first + i * kRoutingThreads, entries - 1)];
      if (id < -1 || id >= experts) bad = i;
    }
    const int64_t at = min(first + bad * kRoutingThreads, entries - 1);
    if (bad >= 0) report_bad_expert(p.context, ids[at], at / p.experts.topk, experts);
  }
}

}  // namespace detail

// Tells every rank how many tokens it will get from us, and adds up what they tell us.
__global__ void __launch_bounds__(kRoutingThreads, 1) count_kernel(const __grid_constant__ CountParams p) {
  const Peers& peers = p.context.peers;
  __shared__ int per_rank[kMaxRanks];
  if (threadIdx.x < kMaxRanks) per_rank[threadIdx.x] = 0;
  __syncthreads();
  detail::list_departures(p, per_rank);
  p.experts.wide ? detail::check_expert_ids<int64_t>(p) : detail::check_expert_ids<int32_t>(p);
  __syncthreads();

  Tally* tallies = peers.control().tally[next_call_number(peers) % 2];
  if (const int peer = warp(); peer < peers.size && !has_failed(p.context)) {
    Tally& tally = *peers.at(peer, &tallies[peers.rank]);
    tally.per_rank[lane()] = per_rank[lane()];
    for (int expert = lane(); expert < p.experts.per_rank; expert += kWarpSize) {
      tally.per_expert[expert] = p.per_expert[peer * p.experts.per_rank + expert];
    }
  }
  const Call call = open_call(p.context, p.route.tokens);

  Counts& counts = p.context.report->counts;
  if (const int target = warp(); target < peers.size) {
    const int source = lane();
    const int prefix = inclusive_sum(call.ok && source < peers.size ? tallies[source].per_rank[target] : 0);
    if (source < peers.size) p.route.rank_prefix[source * peers.size + target] = prefix;
    if (target == peers.rank && source == peers.size - 1) {
      *p.route.summary = {call.number, prefix, prefix - per_rank[peers.rank]};
      if (p.ticket) counts.rows = prefix;
    }
  }
  if (call.ok && p.ticket) {
    if (const int expert = threadIdx.x; expert < p.experts.per_rank) {
      int total = 0;
      for (int source = 0; source < peers.size; ++source) total += tallies[source].per_expert[expert];
      counts.per_expert[expert] = total;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      fence_release();  // The host reads the counts once it sees its ticket.
      store_relaxed(&counts.ticket, p.ticket);
    }
  }
  (void)close_call(p.context, call, 0);
}

namespace detail {

// One round's bitmaps, with a bit for each token that a source sends us.
struct Bitmaps {
  static constexpr int kTokens = kBitmapWords * kWarpSize;

  uint32_t bits[kMaxRanks][kBitmapWords];
  int earlier[kMaxRanks][kBitmapWords];  // Tokens from the same source before this word, in all rounds.
  int first_row[kMaxRanks];              // Of each source.

  __device__ int ordinal(int source, int word) const {
    return earlier[source][word] + bits_below(bits[source][word], lane());
  }
};

// By the block. Returns false on failure.
__device__ inline bool exchange_bitmaps(const PlaceParams& p, const Call& call, int round) {
  const Peers& peers = p.context.peers;
  Control& control = peers.control();
  for (int word = warp(); word < kBitmapWords; word += warps()) {
    const int64_t token = int64_t{round} * Bitmaps::kTokens + word * kWarpSize + lane();
    const unsigned bits = transpose(token < p.route.tokens ? p.route.departures()[token].ranks.bits : 0, peers.size);
    if (lane() < peers.size) *peers.at(lane(), &control.bitmap[round % 2][peers.rank][word]) = bits;
  }
  __syncthreads();
  bool ok = true;
  if (warp() == 0) {
    publish(peers, control.bitmap_sent, peers.everyone(), call.stamp(round));
    ok = wait(p.context, control.bitmap_sent, peers.everyone(), call.stamp(round));
  }
  return __syncthreads_and(ok);
}

// Gives rows to the 32 tokens of one word, a lane each, from every source that sends them.
__device__ inline void place_word(const PlaceParams& p, const Bitmaps& bitmaps, int word, int first_token) {
  const Peers& peers = p.context.peers;
  const int token = first_token + lane();
  int position = 0;  // Among the arrivals: after all of lower token index.
  for (int source = 0; source < peers.size; ++source) {
    if (source != peers.rank) position += bitmaps.ordinal(source, word);
  }
  for (int source = 0; source < peers.size; ++source) {
    if (!(bitmaps.bits[source][word] >> lane() & 1)) continue;
    const int row = bitmaps.first_row[source] + bitmaps.ordinal(source, word);
    p.route.source_tokens[row] = token;
    if (source == peers.rank) {
      p.route.departures()[token].own_row = row;
    } else {
      p.route.arrivals[position++] = {token, source, row};
    }
  }
}

__device__ inline void place_rows(const PlaceParams& p, const Call& call, int rounds) {
  const Peers& peers = p.context.peers;
  __shared__ Bitmaps bitmaps;
  const int source = warp();
  if (source < peers.size && lane() == 0) {
    bitmaps.first_row[source] = source == 0 ? 0 : p.route.rank_prefix[(source - 1) * peers.size + peers.rank];
  }
  int seen = 0;  // Tokens from `source` so far.
  for (int round = 0; round < rounds && exchange_bitmaps(p, call, round); ++round) {
    if (source < peers.size) {
#pragma unroll
      for (int i = 0; i < kBitmapWords / kWarpSize; ++i) {
        const int word = i * kWarpSize + lane();
        const unsigned bits = peers.control().bitmap[round % 2][source][word];
        const int through = seen + inclusive_sum(__popc(bits));
        bitmaps.bits[source][word] = bits;
        bitmaps.earlier[source][word] = through - __popc(bits);
        seen = from_lane(kWarpSize - 1, through);
      }
    }
    __syncthreads();
    for (int word = warp(); word < kBitmapWords; word += warps()) {
      place_word(p, bitmaps, word, round * Bitmaps::kTokens + word * kWarpSize);
    }
  }
}

}  // namespace detail

// Tells every rank which tokens it will get from us, and gives each of those that we get its row and its turn.
__global__ void __launch_bounds__(kRoutingThreads, 1) place_kernel(const __grid_constant__ PlaceParams p) {
  const Route& route = p.route;
  const int ranks = p.context.peers.size;
  const Call call = open_call(p.context, route.tokens, route.summary->id);
  const int rounds = ceil_div(call.most_tokens, detail::Bitmaps::kTokens);
  const int rows = route.summary->rows;
  const Matrix source_tokens = as_column(route.source_tokens);

  if (call.ok && rows <= route.capacity) {
    detail::place_rows(p, call, rounds);
    fill_with_ones(source_tokens, rows, route.capacity);
  } else if (call.ok && warp() == 0) {
    fail_and_tell(p.context, {Cause::kOverflow}, rows, route.capacity);
  }
  if (close_call(p.context, call, rounds)) {
    fill_with_ones(source_tokens, 0, route.capacity);
    if (threadIdx.x < ranks * ranks) route.rank_prefix[threadIdx.x] = 0;
  }
}

}  // namespace deep_ep
