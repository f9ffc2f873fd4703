// Each normal-mode kernel's one parameter.
#pragma once

#include "kernels/context.hpp"
#include "layout/expert_groups.hpp"
#include "layout/links.hpp"
#include "layout/ring.hpp"

namespace deep_ep {

struct LayoutParams {
  static constexpr int kThreads = 256;
  static constexpr int kExpertsPerBlock = 4096;

  Context context;
  int tokens;
  Experts experts;
  const byte* ids;      // [tokens][topk]
  int32_t* per_rank;    // [ranks], zeroed
  int32_t* per_node;    // [nodes], zeroed; only across nodes
  int32_t* per_expert;  // [ranks x experts.per_rank], zeroed
  bool* membership;     // [tokens][ranks]
};

constexpr int kRoutingThreads = kWarpSize * kWarpSize;  // One block.

struct OrdinalParams {
  static constexpr int kExpertsPerBlock = 256;

  Context context;
  int tokens;
  Experts experts;
  const byte* ids;  // [tokens][topk]
  Choice* choices;  // Likewise.
};

struct CountParams {
  Context context;
  Route route;
  Experts experts;
  const bool* membership;     // [tokens][ranks]
  const int32_t* per_expert;  // [ranks x experts.per_rank]
  const byte* ids;            // [tokens][topk]; only checked
  uint64_t request_id;        // Nonzero if the host waits for the counts.
  ExpertGroups groups;
};

struct PlaceParams {
  Context context;
  Route route;
  bool is_guess;  // The route's room was chosen before the counts were known.
};

// What dispatch and combine have in common.
struct Transfer {
  Context context;
  Route route;
  Payload in, out;
  Packet packet;
  Ring ring;
  StageLayout stages;
  Links links;
  ExpertGroups groups;
  SourceMetadata source_metadata;  // Absent unless a dispatch is to write it, or a combine to follow it.

  // Across nodes: where a unit of our own goes.
  __device__ RankSet nodes_of(unsigned chunk_index) const {
    return route.destinations()[chunk_index / packet.chunks_per_row].nodes;
  }
};

// A dispatch block's warps: | stagers | pullers | herald | exporters |. The first two kinds have one stage each.
struct DispatchParams : Transfer {
  static constexpr int kMaxWarps = 32;

  Experts experts;
  int out_rows;
  bool zeroes_padding;
};

// A combine block's warps: | senders | herald | team | team | ...
// where a team is          | gatherer | summers | couriers |
struct WarpRoles {
  static constexpr int kMaxWarps = kAcrossNodes ? 32 : 28;                       // Leaves a summer the registers for
  static constexpr int kVectorsPerReducer = 4;                                   // this many vectors in each lane.
  static constexpr int kMaxWarpsInGroups = kMaxWarps - (kAcrossNodes ? 6 : 10);  // The rest send.
  static constexpr int kMaxWarpGroups = 4;
  static constexpr int kNetworkWarps = kAcrossNodes ? 4 : 0;     // In each team.
  static constexpr int kSumQueueBytes = kAcrossNodes ? 128 : 0;  // For each team, in shared memory behind the stages.

  int producers;  // One stage each.
  int warp_groups;
  int reducers;  // In each team.
  int depth;     // Stages of each team.

  __host__ __device__ int warps_per_group() const { return 1 + reducers + kNetworkWarps; }
  __host__ __device__ int warps() const { return producers + 1 + warp_groups * warps_per_group(); }
  __host__ __device__ int stages() const { return producers + warp_groups * depth; }
};

struct CombineParams : Transfer {
  WarpRoles roles;
  int in_rows;
  int biases;
  Matrix bias[2];
};

}  // namespace deep_ep
