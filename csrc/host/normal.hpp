// Launches the normal-mode kernels on one window. The Python caller checks the arguments and orders the calls. A
// dispatch that needs a new route runs route and dispatch; one that reuses a route runs only dispatch. The
// window's GPU must be the current one.
#pragma once

#include <chrono>
#include <vector>

#include "host/geometry.hpp"
#include "host/kernels.hpp"
#include "host/route_arrays.hpp"
#include "host/window.hpp"

namespace deep_ep {

// The arguments that all launches of one call share.
struct CallArguments {
  cudaStream_t stream;
  Signature signature;
  int num_sms;
};

// What a route is made from.
struct RouteInputs {
  const byte* ids;  // [tokens][topk]. With a layout they are only checked, and may be null.
  // The layout, for a route without ExpertGroups. With `RouteShape::is_mapped`, `membership` is the routing map.
  const bool* membership;
  int32_t* per_expert;
  byte* copy_of_ids;  // Where to copy the ids, or null.
};

// Describes the received rows, which are a dispatch's output or a combine's input.
struct RowLayout {
  int rows;  // The rows that the tensors have room for.
  RowForm form;
  SourceMetadata source_metadata;  // Absent unless a dispatch is to write it or a combine is to read it.
};

class NormalMode {
 public:
  NormalMode(std::shared_ptr<Window> window, Limits limits)
      : window_(std::move(window)),
        limits_(limits),
        link_shape_{window_->group().topology.most_links, !window_->group().topology.puts_are_copies} {}

  int device() const { return window_->device(); }

  // These two fill in `params.context` themselves.
  void layout(cudaStream_t stream, LayoutParams params) const;
  void weigh(cudaStream_t stream, Element element, WeighParams params) const;

  // Writes the route's `choices`, if it has them, and `per_expert` unless that is null.
  void assign_ordinals(cudaStream_t stream, const RouteArrays& arrays, const byte* ids, int32_t* per_expert) const;

  // A nonzero `request_id` says that the host will wait for the counts, and has guessed the route's room. If that turns
  // out too small, the caller must give it more and call resume_route.
  void route(const CallArguments& call, const RouteArrays& arrays, const RouteInputs& inputs,
             uint64_t request_id) const;
  void resume_route(const CallArguments& call, const RouteArrays& arrays, uint64_t request_id) const;

  // Polls the host status until the route kernel has written the counts for `request_id`. Returns null if normal mode
  // fails or `max_wait` passes first.
  const ReceiveCounts* await_counts(uint64_t request_id, std::chrono::duration<double> max_wait) const;

  void dispatch(const CallArguments& call, RouteArrays& arrays, Payload in, const Payload& out,
                const RowLayout& row_layout, bool zeroes_padding) const;
  void combine(const CallArguments& call, const RouteArrays& arrays, const Payload& in, const Payload& out,
               const RowLayout& row_layout, const std::vector<Matrix>& biases, const float* factors,
               Element element) const;

 private:
  Transfer transfer(const CallArguments& call, const RouteArrays& arrays, const Payload& in, const Payload& out,
                    const Geometry& geometry, const RowLayout& row_layout) const;
  int blocks(const CallArguments& call) const { return std::clamp(call.num_sms, 1, limits_.sms); }

  std::shared_ptr<Window> window_;
  Limits limits_;
  LinkShape link_shape_;
};

}  // namespace deep_ep
