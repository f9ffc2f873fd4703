// The first half of route_kernel (route.cuh). Every rank tells every other how many tokens it will send, as part of the
// handshake. From the result the host learns how many rows will arrive, and allocates the outputs.
#pragma once

#include "kernels/normal/handshake.cuh"
#include "kernels/normal/ordinals.cuh"

namespace deep_ep::detail {

// How many of this rank's tokens go to each rank and to each node. It lives in shared memory.
struct OwnCounts {
  int per_rank[kMaxRanks];
  int per_node[kMaxNodes];
};

// Prefetches the start of an input into L2. Called by the whole block, which would otherwise wait for DRAM in every
// iteration of its loops.
__device__ inline void prefetch(const void* start, int64_t bytes) {
  constexpr int64_t kMaxBytes = 2 << 20;  // This fits easily in any L2 cache.
#pragma unroll 1
  for (int at = threadIdx.x * kLineBytes; at < min(bytes, kMaxBytes); at += kRoutingThreads * kLineBytes) {
    prefetch_line(static_cast<const byte*>(start) + at);
  }
}

// The ranks that a token goes to, by the layout or else by its expert ids. Called by one thread.
__device__ inline GroupSet ranks_of(const RouteParams& p, int64_t token) {
  const Group& group = p.context.group;
  GroupSet ranks{};
  if (!p.membership) {
#pragma unroll 8
    for (int column = 0; column < p.experts.topk; ++column) {
      const uint64_t id = p.experts.read(p.ids, token * p.experts.topk + column);
      if (id < group.size() * p.experts.per_rank) ranks.add(unsigned(id) / p.experts.per_rank);
    }
    return ranks;
  }
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const bool* row = p.membership + token * group.size() + rank_block * kWarpSize;
    unsigned bits = 0;
    for (int i = 0; i < group.rank_block_size(rank_block); ++i) bits |= unsigned{row[i]} << i;
    ranks.rank_blocks[rank_block] = {bits};
  }
  return ranks;
}

// Records each token's ranks in the route, and counts the tokens for each rank and node. Called by the whole block,
// with one thread for each token.
template <class Routing>
__device__ void find_destinations(const RouteParams& p, OwnCounts& own) {
  const Group& group = p.context.group;
  // The condition keeps all lanes of a warp in the loop together, as count_members requires.
  for (int64_t token = threadIdx.x; token - lane() < p.route.tokens; token += blockDim.x) {
    const bool exists = token < p.route.tokens;
    const GroupSet token_ranks = exists ? ranks_of(p, token) : GroupSet{};
    const RankSet nodes = Routing::count_members(group, token_ranks, own.per_rank, own.per_node);
    if (!exists) continue;
    Routing::store_destinations(p.route, token, token_ranks, nodes);
  }
}

// Reports an expert id that is neither -1 nor in range, if there is one, and makes the copy of the ids. Called by the
// whole block.
template <class Id>
__device__ void check_expert_ids(const RouteParams& p) {
  const Id* ids = reinterpret_cast<const Id*>(p.ids);
  Id* copy = reinterpret_cast<Id*>(p.copy_of_ids);
  const int experts = p.context.group.size() * p.experts.per_rank;
  const int64_t count = int64_t{p.route.tokens} * p.experts.topk;
  // A single block can hide the latency of DRAM only by keeping many loads in flight in each thread.
  constexpr int kBatch = 64 / sizeof(Id);
  for (int64_t first = threadIdx.x; first < count; first += kBatch * kRoutingThreads) {
    Id batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = ids[min(first + i * kRoutingThreads, count - 1)];
    int bad = -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (batch[i] < -1 || batch[i] >= experts) bad = i;
      if (const int64_t at = first + i * kRoutingThreads; copy && at < count) copy[at] = batch[i];
    }
    const int64_t at = min(first + bad * kRoutingThreads, count - 1);
    if (bad >= 0) report_bad_input(p.context, {BadInput::kNoSuchExpert, int(at / p.experts.topk), experts, ids[at]});
  }
}

// Writes this rank's token counts into its handshake for `peer`, which open_call then publishes. Called by one warp.
template <class Routing>
__device__ void write_counts(const RouteParams& p, const OwnCounts& own, uint64_t call_number, int peer) {
  const Group& group = p.context.group;
  TokenCounts& counts = handshake_for(group, call_number, peer).counts;
  const uint64_t bad_input_call = load_relaxed(&group.own->progress.bad_input_call);  // It overlaps the loads below.
  Routing::write_entries(p, own.per_node, peer, counts);
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    if (const int rank = lane_rank(rank_block); rank < group.size()) counts.per_rank()[rank] = own.per_rank[rank];
  }
  for (int expert = lane(); expert < p.experts.per_rank; expert += kWarpSize) {
    counts.per_expert(group.size())[expert] = p.per_expert[peer * p.experts.per_rank + expert];
  }
  if (lane() == 0) {
    counts.has_bad_input = bad_input_call == call_number;
    counts.room = p.request_id || p.context.trace ? -1 : p.route.most_rows;
  }
}

// Computes the column of `rank_prefix` for the destination `target`, a prefix sum over the sources. If `target` is this
// rank, it also writes the route's summary and gives the host the totals. All counts are 0 if the call has failed.
// Returns whether `target` is known to have room. Called by one warp, with one lane for each source.
template <class Routing>
__device__ bool sum_over_sources(const RouteParams& p, const Call& call, Handshake* handshakes, int target) {
  const Group& group = p.context.group;
  RouteSummary summary{call.number, call.most_tokens};
  const int room = handshakes[target].counts.room;
  int bad_input_rank = kMaxRanks;
  for (int rank_block = 0; rank_block < group.rank_blocks(); ++rank_block) {
    const int source = lane_rank(rank_block);
    const bool is_counted = call.ok && source < group.size();
    const int rows = is_counted ? handshakes[source].counts.per_rank()[target] : 0;
    if (is_counted && handshakes[source].counts.has_bad_input) bad_input_rank = min(bad_input_rank, source);
    const int prefix = summary.rows + inclusive_sum(rows);
    if (source < group.size()) p.route.rank_prefix[source * group.size() + target] = prefix;
    if (source < group.size() && target == group.rank() && p.groups.present()) p.groups.source_prefix[source] = prefix;
    summary.rows = from_lane(kWarpSize - 1, prefix);

    // Rows from a source that this rank is the gateway of, including itself, do not come from another rank's ring.
    const bool is_link = is_counted && group.gateway_local_rank(source) == group.peers.rank;
    summary.receive_entries += __reduce_add_sync(kAllLanes, is_link ? 0 : rows);
    summary.entries += Routing::sum_entries(is_link, handshakes[source].counts);
  }
  bad_input_rank = __reduce_min_sync(kAllLanes, bad_input_rank);
  if (target == group.rank() && lane() == 0) {
    *p.route.summary = summary;
    ReceiveCounts& for_host = p.context.status->counts;
    if (p.request_id)
      for_host.rows = summary.rows, for_host.entries = summary.entries, for_host.bad_input_rank = bad_input_rank;
  }
  return summary.rows <= room;
}

// Fills in ExpertGroups: the number of rows of each local expert, where they end, and where the rows from each source
// start. Called by the whole block. Thread e handles local expert e, and passes that expert's number of rows as
// `count`.
__device__ inline void group_by_expert(const RouteParams& p, const Call& call, Handshake* handshakes, int count) {
  const ExpertGroups& groups = p.groups;
  const int expert = threadIdx.x, ranks = p.context.group.size();
  // A block-wide exclusive prefix sum of the padded counts gives each expert's first row.
  __shared__ int per_warp[kWarpSize];
  const int padded = round_up(count, groups.alignment), padded_prefix = inclusive_sum(padded);
  if (lane() == kWarpSize - 1) per_warp[expert / kWarpSize] = padded_prefix;
  __syncthreads();
  int row = __reduce_add_sync(kAllLanes, lane() < expert / kWarpSize ? per_warp[lane()] : 0) + padded_prefix - padded;
  if (expert >= p.experts.per_rank) return;

  groups.counts[expert] = count;
  groups.prefix[expert] = row + (groups.expanded ? count : padded);
  if (groups.total_counts) groups.total_counts[expert] += count;
  for (int source = 0; call.ok && source < ranks; ++source) {
    groups.first_rows[source * p.experts.per_rank + expert] = row;
    row += handshakes[source].counts.per_expert(ranks)[expert];
  }
}

// Sends every rank the number of tokens that it will get from this one, and adds up the numbers received. Called by
// the whole block. It opens the call, and leaves it open.
template <class Routing>
__device__ Call exchange_counts(const RouteParams& p, ChoiceCounts& scratch) {
  const Group& group = p.context.group;
  const bool traced = p.context.trace;
  const uint64_t start_ns = traced ? now_ns() : 0;
  if (p.membership) prefetch(p.membership, int64_t{p.route.tokens} * group.size());
  prefetch(p.ids, int64_t{p.route.tokens} * p.experts.topk * p.experts.id_bytes());
  const uint64_t call_number = next_call_number(group);
  const uint32_t failed = load_relaxed(&p.context.health->failed);
  __shared__ OwnCounts own;
  if (threadIdx.x < kMaxRanks) own.per_rank[threadIdx.x] = 0;
  if (threadIdx.x < kMaxNodes) own.per_node[threadIdx.x] = 0;
  __syncthreads();
  find_destinations<Routing>(p, own);
  p.experts.wide ? check_expert_ids<int64_t>(p) : check_expert_ids<int32_t>(p);
  __syncthreads();  // The counts in `own`, and the tokens' destinations, must be complete before they are sent.
  if (p.numbers_choices) {
    for (int first = 0; first < group.size() * p.experts.per_rank; first += RouteParams::kExpertsPerBlock) {
      number_choices(p, first, scratch);
      __syncthreads();  // The same goes for `per_expert`. Each range also reuses the scratch memory.
    }
  }

  // Nothing is sent after a failure, because a peer may still be reading the buffers of an earlier call.
  if (!failed) {
    for_each_rank(group, [&](int peer) { write_counts<Routing>(p, own, call_number, peer); });
    Routing::send_first_bitmaps(p, call_number);
  }
  const Call call = open_call(p.context, {traced, p.route.tokens, 0, 0,
                                          Handshake::bytes_with_counts(group.size(), p.experts.per_rank), start_ns});

  Handshake* handshakes = group.control().handshakes[call.number % 2];
  bool have_room = true;
  for_each_rank(group, [&](int target) { have_room &= sum_over_sources<Routing>(p, call, handshakes, target); });
  const int expert = threadIdx.x;
  int count = 0;
  for (int source = 0; call.ok && expert < p.experts.per_rank && source < group.size(); ++source) {
    count += handshakes[source].counts.per_expert(group.size())[expert];
  }
  ReceiveCounts& for_host = p.context.status->counts;
  const bool tells_host = call.ok && p.request_id;
  if (tells_host && expert < p.experts.per_rank) for_host.per_expert[expert] = count;
  have_room = __syncthreads_and(have_room);  // The fence below must also cover the counts that other threads wrote.
  if (threadIdx.x == 0) {
    p.route.summary->dispatch_shakes_hands = !have_room;
    // The host reads the counts as soon as it sees its request id.
    if (tells_host) fence_release(), store_relaxed(&for_host.request_id, p.request_id);
  }
  if (traced && expert < p.experts.per_rank)
    record_expert(current_record(p.context), expert, count, p.experts.per_rank);
  if (p.groups.present()) group_by_expert(p, call, handshakes, count);
  return call;
}

}  // namespace deep_ep::detail
