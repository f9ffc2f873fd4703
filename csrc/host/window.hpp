// Owns a rank's window, its mappings of the peers' windows, and the report that its kernels write to.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/context.hpp"

namespace deep_ep {

class Window {
 public:
  Window(int device, int rank, int ranks, WindowLayout layout, double timeout_seconds);

  // Each rank passes its ipc_handle() to all, and then connects.
  std::string ipc_handle() const;
  void connect(const std::vector<std::string>& handles);

  int device() const { return device_; }
  int ranks() const { return peers_.size; }
  const WindowLayout& layout() const { return layout_; }
  byte* ring() const { return peers_.windows[peers_.rank] + layout_.ring_offset(); }
  byte* region() const { return peers_.windows[peers_.rank] + layout_.region_offset(); }
  Context context(const Signature& signature) const;  // For normal mode.

  // None of these waits for the GPU.
  bool has_news() const;                   // Anything to take.
  std::optional<Failure> failure() const;  // Of normal mode, where it is final.
  std::optional<Failure> take_low_latency_failure();
  std::optional<BadExpert> take_bad_expert();
  const Counts* counts(uint64_t ticket) const;
  void abandon();  // Stops normal mode's waiting kernels.

 private:
  // Gives memory back to the CUDA runtime in the way that it was obtained.
  struct Release {
    int device;
    cudaError_t (*function)(void*);
    void operator()(void* memory) const;
  };

  int device_;
  WindowLayout layout_;
  uint64_t timeout_ns_;
  Peers peers_;
  std::unique_ptr<Report, Release> report_;
  std::vector<std::unique_ptr<void, Release>> mappings_;
  std::unique_ptr<void, Release> memory_;  // Last, so freed first: cudaFree waits for the kernels that use the rest.
};

}  // namespace deep_ep
