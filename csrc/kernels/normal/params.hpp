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

// The block size of ordinal_kernel, count_kernel and place_kernel, which rely on having exactly 32 warps.
constexpr int kRoutingThreads = kWarpSize * kWarpSize;

// For ordinal_kernel, which runs before an expanded dispatch.
struct OrdinalParams {
  static constexpr int kExpertsPerBlock = 256;

  Context context;
  int tokens;
  Experts experts;
  const byte* ids;  // [tokens][topk]
  Choice* choices;  // [tokens][topk]: the output
};

// For count_kernel, the first of the two kernels that make a route.
struct CountParams {
  Context context;
  Route route;
  Experts experts;
  const bool* membership;     // [tokens][ranks]
  const int32_t* per_expert;  // [ranks x experts.per_rank]
  const byte* ids;            // [tokens][topk]; read only to report ids that are out of range
  uint64_t request_id;        // Nonzero if the host waits for the counts.
  ExpertGroups groups;
};

// For place_kernel, the second of the two kernels that make a route.
struct PlaceParams {
  Context context;
  Route route;
  bool is_guess;  // Whether the host sized the route's arrays before it knew the counts.
};

// Chooses the Placement of a kernel (placement.cuh). A dispatch has only the first two.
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
  Matrix gradients;         // Those of the products, which the kernel turns into those of `rows`.
  float* factor_gradients;  // [count]: the other output.
};

}  // namespace deep_ep
