// Launches the normal-mode kernels on one window. The caller has checked the arguments, and orders the calls.
#pragma once

#include <chrono>
#include <vector>

#include "host/geometry.hpp"
#include "host/kernels.hpp"
#include "host/window.hpp"

namespace deep_ep {

// What every launch needs to know.
struct Request {
  cudaStream_t stream;
  Signature signature;
  int num_sms;
};

// How the received rows lie: those that a dispatch writes, or that a combine reads.
struct RowLayout {
  int rows;
  bool expanded = false;
  bool zeroes_padding = false;
  ExpertGroups groups;
  SourceMetadata source_metadata;
};

class NormalMode {
 public:
  NormalMode(std::shared_ptr<Window> window, Limits limits) : window_(std::move(window)), limits_(limits) {}

  // These take their parameters with the context still empty.
  void layout(cudaStream_t stream, LayoutParams params) const;
  void assign_ordinals(cudaStream_t stream, OrdinalParams params) const;
  void count(const Request& request, CountParams params) const;

  // Spins until the counts with this ticket are there. Null if the buffer fails or `patience` runs out first.
  const ReceiveCounts* await_counts(uint64_t request_id, std::chrono::duration<double> patience) const;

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
};

}  // namespace deep_ep
