// The parameter structs of the normal-mode kernels. The host fills one in (host/normal.cpp), and the kernel takes it as
// its only argument.
#pragma once

#include "kernels/context.hpp"
#include "layout/expert_groups.hpp"
#include "layout/links.hpp"
#include "layout/ring.hpp"

namespace deep_ep {

// For layout_kernel, which implements get_dispatch_layout. The host zeroes the three arrays of counts before the
// launch.
struct LayoutParams {
  static constexpr int kThreads = 256;
  static constexpr int kExpertsPerBlock = 4096;

  Context context;
  int tokens;
  Experts experts;
  const byte* ids;      // [tokens][topk]
  int32_t* per_rank;    // [ranks]
  int32_t* per_node;    // [nodes]; used only across nodes
  int32_t* per_expert;  // [ranks x experts.per_rank]
  bool* membership;     // [tokens][ranks]: whether the token goes to the rank
};

// The block size of ordinal_kernel, map_kernel and route_kernel, which rely on having exactly 32 warps.
constexpr int kRoutingThreads = kWarpSize * kWarpSize;

// For ordinal_kernel. Both outputs are optional.
struct OrdinalParams {
  static constexpr int kExpertsPerBlock = 256;

  Context context;
  int tokens;
  Experts experts;
  const byte* ids;      // [tokens][topk]
  Choice* choices;      // [tokens][topk]: what an expanded dispatch sends.
  int32_t* per_expert;  // [ranks x experts.per_rank]: how often each expert is named.
};

// For map_kernel. The host zeroes `membership` before the launch.
struct MapParams {
  Context context;
  int tokens;
  Divisor local_experts;
  const bool* map;      // [tokens][experts]
  int32_t* ordinals;    // [tokens][experts]: what a dispatch with the Mapped placement sends.
  int32_t* per_expert;  // [experts]
  bool* membership;     // [tokens][ranks]
};

// For route_kernel. Given a layout, it reads `per_expert` and only checks the ids. Otherwise the ids say where tokens
// go.
struct RouteParams : OrdinalParams {
  // With up to this many experts, the kernel does the work of ordinal_kernel itself, and so saves a launch.
  static constexpr int kMostExpertsToNumber = 2 * kExpertsPerBlock;

  Route route;
  ExpertGroups groups;
  const bool* membership;  // [tokens][ranks], or null if there is no layout.
  byte* copy_of_ids;       // Where to copy the ids, or null.
  bool numbers_choices;    // Whether to do the work of ordinal_kernel.
  // Nonzero if the host waits for the counts. It has then sized the route's arrays by a guess.
  uint64_t request_id;
  // Whether an earlier launch has exchanged the counts, and then stopped because that guess was too small.
  bool resumes;
};

// Chooses the Placement of a kernel (placement.cuh). A dispatch has only the first two, and Mapped in place of the
// second if its route is from a map.
enum class RowForm { kCompact, kExpanded, kSummed };

// The parameters that dispatch_kernel and combine_kernel have in common.
struct Transfer {
  Context context;
  Route route;
  Payload in, out;
  Packet packet;
  Ring ring;
  StageLayout stages;
  Links links;
  ExpertGroups groups;
  SourceMetadata source_metadata;  // Absent unless a dispatch is to write it or a combine is to read it.
};

// For dispatch_kernel. The warps of a block are laid out as follows, and each producer and consumer has one stage:
//
//   | producers | consumers | signal warp | network warps (across nodes only) |
struct DispatchParams : Transfer {
  static constexpr int kMaxWarps = 32;

  Experts experts;
  int out_rows;         // The number of rows in `out`.
  bool zeroes_padding;  // Whether an expanded dispatch zeroes the padding after each expert's rows.
  bool follows_route;   // Whether this is the route's first dispatch, which directly follows route_kernel.
};

// How the warps of a combine_kernel block divide the work. Producers send rows, and warp groups add them up:
//
//   block:       | producers | signal warp | warp group | warp group | ...
//   warp group:  | loader | reducers | network warps (across nodes only) |
struct WarpRoles {
  // The limit on warps leaves each lane of a reducer enough registers to accumulate kVectorsPerReducer vectors.
  static constexpr int kMaxWarps = kAcrossNodes ? 32 : 28;
  static constexpr int kVectorsPerReducer = 4;
  // The warps beyond this limit are kept for the producers and the signal warp.
  static constexpr int kMaxWarpsInGroups = kMaxWarps - (kAcrossNodes ? 6 : 10);
  static constexpr int kMaxWarpGroups = 4;
  static constexpr int kNetworkWarps = kAcrossNodes ? 4 : 0;     // In each warp group.
  static constexpr int kSumQueueBytes = kAcrossNodes ? 128 : 0;  // For each warp group, stored after the stages.

  int producers;  // Each has one stage.
  int warp_groups;
  int reducers;  // In each warp group.
  int depth;     // The number of stages of each warp group.

  __host__ __device__ int warps_per_group() const { return 1 + reducers + kNetworkWarps; }
  __host__ __device__ int warps() const { return producers + 1 + warp_groups * warps_per_group(); }
  __host__ __device__ int stages() const { return producers + warp_groups * depth; }
};

// For combine_kernel.
struct CombineParams : Transfer {
  WarpRoles roles;
  int in_rows;  // The number of rows in `in`.
  int biases;   // How many elements of `bias` are in use.
  Matrix bias[2];
  const float* factors;  // [in_rows], or null. The Summed placement multiplies each row by its factor.
};

// For weigh_kernel.
struct WeighParams {
  static constexpr int kThreads = 256;

  Context context;
  int count;                // The number of rows.
  Matrix rows;              // The rows before they were multiplied.
  const float* factors;     // [count]
  Matrix gradients;         // The gradients of the multiplied rows, overwritten with those of `rows`.
  float* factor_gradients;  // [count]: the other output.
};

}  // namespace deep_ep
