// The host's view of a rank's window, and of the host status that its kernels write to. This class owns the host
// status and the rank's OwnState, but not the window's memory.
#pragma once

#include <optional>

#include "host/cuda.hpp"
#include "kernels/context.hpp"
#include "layout/window.hpp"

namespace deep_ep {

class Window {
 public:
  // With the window in host memory, this many blocks are enough to use all of PCIe's bandwidth.
  static constexpr int kBlocksForHostMemory = 4;

  // Zeroes the window, which would erase a peer's signals. So no rank may launch a kernel until all ranks have
  // constructed their Window.
  Window(int device, const Group& group, WindowLayout layout, double timeout_seconds, bool is_in_host_memory);

  int device() const { return device_; }
  bool is_in_host_memory() const { return is_in_host_memory_; }
  const Group& group() const { return group_; }
  const WindowLayout& layout() const { return layout_; }
  byte* ring() const { return base() + layout_.ring_offset(); }
  byte* region() const { return base() + layout_.region_offset(); }
  byte* links() const { return base() + layout_.links_offset(); }
  byte* staging() const { return base() + layout_.staging_offset(); }
  // The context of a normal-mode kernel. LowLatencyMode adapts it for its own kernels.
  Context context(const Signature& signature) const;

  // Sets the trace rings for kernels that are launched or planned from here on. Null turns tracing off.
  void trace(TraceRing* normal, TraceRing* low_latency) { normal_trace_ = normal, low_latency_trace_ = low_latency; }
  TraceRing* low_latency_trace() const { return low_latency_trace_; }

  // The functions below use only the host status, so none of them waits for the GPU.
  bool has_errors() const;                 // Whether a low-latency failure or a bad input is there to take.
  std::optional<Failure> failure() const;  // Normal mode's failure, which is permanent and so is never cleared.
  std::optional<Failure> take_low_latency_failure();
  std::optional<BadInput> take_bad_input();
  const ReceiveCounts* counts(uint64_t request_id) const;  // Null until that request's counts have arrived.
  void abandon(Cause normal, Cause low_latency);  // Unless it is kNone, that mode's kernels stop waiting for peers.

  // Launches a kernel that fails the context's mode, and tells the peers why.
  void break_off(cudaStream_t stream, const Context& context, Cause cause) const;

  // The two steps of a test that the ranks of a node really reach each other's windows. All ranks must finish the first
  // before any starts the second, which returns the peers whose bytes were wrong. Both wait for the GPU.
  void write_probes() const { probe(false); }
  RankSet check_probes() const { return probe(true), status_->failed_probes; }

 private:
  void probe(bool checks) const;
  byte* base() const { return group_.peers.window; }

  int device_;
  Group group_;
  WindowLayout layout_;
  uint64_t timeout_ns_;
  bool is_in_host_memory_;
  Owned<HostStatus> status_;
  Owned<OwnState> own_;
  TraceRing *normal_trace_ = nullptr, *low_latency_trace_ = nullptr;
};

}  // namespace deep_ep
