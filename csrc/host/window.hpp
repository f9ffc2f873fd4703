// A rank's window, whose memory belongs to someone else, and the report that its kernels write to.
#pragma once

#include <optional>

#include "host/cuda.hpp"
#include "kernels/context.hpp"
#include "layout/window.hpp"

namespace deep_ep {

class Window {
 public:
  // Zeroes the window, so no peer may use its own until all ranks have made theirs.
  Window(int device, const Group& group, WindowLayout layout, double timeout_seconds);

  int device() const { return device_; }
  const Group& group() const { return group_; }
  const WindowLayout& layout() const { return layout_; }
  byte* ring() const { return base() + layout_.ring_offset(); }
  byte* region() const { return base() + layout_.region_offset(); }
  byte* links() const { return base() + layout_.links_offset(); }
  byte* staging() const { return base() + layout_.staging_offset(); }
  Context context(const Signature& signature) const;  // For normal mode.

  // For kernels that are launched, or planned, from now on. Null turns tracing off.
  void trace(TraceRing* normal, TraceRing* low_latency) { normal_trace_ = normal, low_latency_trace_ = low_latency; }
  TraceRing* low_latency_trace() const { return low_latency_trace_; }

  // None of these waits for the GPU.
  bool has_errors() const;                 // Anything to take.
  std::optional<Failure> failure() const;  // Of normal mode, where it is final.
  std::optional<Failure> take_low_latency_failure();
  std::optional<BadInput> take_bad_input();
  const ReceiveCounts* counts(uint64_t request_id) const;
  void abandon(bool normal, bool low_latency);  // Whether each mode's kernels are to stop waiting.

 private:
  byte* base() const { return group_.peers.window; }

  int device_;
  Group group_;
  WindowLayout layout_;
  uint64_t timeout_ns_;
  Owned<HostStatus> status_;
  TraceRing *normal_trace_ = nullptr, *low_latency_trace_ = nullptr;
};

}  // namespace deep_ep
