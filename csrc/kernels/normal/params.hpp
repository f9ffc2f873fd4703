// Each normal-mode kernel's one parameter.
#pragma once

#include "kernels/context.hpp"
#include "layout/groups.hpp"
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
  uint64_t ticket;            // Nonzero if the host waits for the counts.
  Groups groups;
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
  Groups groups;
  Provenance provenance;  // Absent unless a dispatch is to write it, or a combine to follow it.

  // Across nodes: where a unit of our own goes.
  __device__ RankSet nodes_of(unsigned unit) const { return route.destinations()[unit / packet.pieces].nodes; }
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
struct Crew {
  static constexpr int kMaxWarps = kAcrossNodes ? 32 : 28;                   // Leaves a summer the registers for
  static constexpr int kVectorsPerSummer = 4;                                // this many vectors in each lane.
  static constexpr int kMaxTeamWarps = kMaxWarps - (kAcrossNodes ? 6 : 10);  // The rest send.
  static constexpr int kMaxTeams = 4;
  static constexpr int kCouriers = kAcrossNodes ? 4 : 0;         // In each team.
  static constexpr int kHandoverBytes = kAcrossNodes ? 128 : 0;  // For each team, in shared memory behind the stages.

  int senders;  // One stage each.
  int teams;
  int summers;  // In each team.
  int depth;    // Stages of each team.

  __host__ __device__ int team_size() const { return 1 + summers + kCouriers; }
  __host__ __device__ int warps() const { return senders + 1 + teams * team_size(); }
  __host__ __device__ int stages() const { return senders + teams * depth; }
};

struct CombineParams : Transfer {
  Crew crew;
  int in_rows;
  int biases;
  Matrix bias[2];
};

}  // namespace deep_ep
