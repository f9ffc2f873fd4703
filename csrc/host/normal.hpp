// Launches the normal-mode kernels on one window. The Python caller checks the arguments and orders the calls. A
// dispatch that needs a new route runs count, place and dispatch; one that reuses a route runs only dispatch.
#pragma once

#include <chrono>
#include <vector>

#include "host/geometry.hpp"
#include "host/kernels.hpp"
#include "host/window.hpp"

namespace deep_ep {

// The arguments that all launches of one call share.
struct Request {
  cudaStream_t stream;
  Signature signature;
  int num_sms;
};

// Describes the received rows, which are a dispatch's output or a combine's input.
struct RowLayout {
  int rows;  // The rows that the tensors have room for.
  RowForm form = RowForm::kCompact;
  bool zeroes_padding = false;  // Whether an expanded dispatch zeroes the padding after each expert's rows.
  ExpertGroups groups;
  SourceMetadata source_metadata;
  const float* factors = nullptr;  // See CombineParams.
};

class NormalMode {
 public:
  NormalMode(std::shared_ptr<Window> window, Limits limits)
      : window_(std::move(window)),
        limits_(limits),
        link_shape_{window_->group().topology.most_links, !window_->group().topology.puts_are_copies} {}

  // These four fill in `params.context` themselves.
  void layout(cudaStream_t stream, LayoutParams params) const;
  void assign_ordinals(cudaStream_t stream, OrdinalParams params) const;
  void weigh(cudaStream_t stream, Element element, WeighParams params) const;
  void count(const Request& request, CountParams params) const;

  // Polls the host status until the count kernel has written the counts for `request_id`. Returns null if normal mode
  // fails or `max_wait` passes first.
  const ReceiveCounts* await_counts(uint64_t request_id, std::chrono::duration<double> max_wait) const;

  // `is_guess` says that the route was allocated before the counts were known. If it turns out too small, the kernel
  // does nothing, and the caller must launch it again with a larger route.
  void place(const Request& request, const Route& route, bool is_guess) const;
  void dispatch(const Request& request, const Route& route, const Payload& in, const Payload& out, Experts experts,
                const RowLayout& row_layout) const;
  void combine(const Request& request, const Route& route, const Payload& in, const Payload& out,
               const std::vector<Matrix>& biases, Element element, const RowLayout& row_layout) const;

 private:
  Transfer transfer(const Request& request, const Route& route, const Payload& in, const Payload& out,
                    const Geometry& geometry, const RowLayout& row_layout) const;
  int blocks(const Request& request) const { return std::clamp(request.num_sms, 1, limits_.sms); }
  Grid grid(const Request& request, const Geometry& geometry) const;

  std::shared_ptr<Window> window_;
  Limits limits_;
  LinkShape link_shape_;
};

}  // namespace deep_ep
