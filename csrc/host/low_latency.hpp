// Launches the low-latency kernels on one window. The caller has checked the arguments, and orders the calls.
#pragma once

#include "host/device.hpp"
#include "host/kernels.hpp"
#include "host/window.hpp"

namespace deep_ep {

// Everything about a call but its tensors and its ticket. It does not keep the window alive.
template <class Params>
struct Plan {
  struct Launch {
    Kernel<Params> kernel;
    Grid grid;
  };

  int device;
  Launch send, receive;
  Params params;
};

class LowLatencyMode {
 public:
  // `isolated` sends everything through the network, even within the node.
  LowLatencyMode(std::shared_ptr<Window> window, Limits limits, bool shrink, bool isolated, bool peer_atomics)
      : window_(std::move(window)),
        limits_(limits),
        shrink_(shrink),
        isolated_(isolated),
        peer_atomics_(peer_atomics) {}

  Plan<LowLatencyDispatchParams> plan_dispatch(const Shape& shape, const Signature& signature, int tokens) const;
  Plan<LowLatencyCombineParams> plan_combine(const Shape& shape, const Signature& signature, int tokens) const;

  void clean(cudaStream_t stream, const Signature& signature) const;
  // `status` gets the mask as it was before.
  void update_mask(cudaStream_t stream, const GroupSet& mask, const GroupSet& unmask, int32_t* status) const;

  // Waits for the stream.
  bool has_failed(cudaStream_t stream) const;

 private:
  LowLatencyState* state() const;
  Context context(const Signature& signature) const;
  Exchange exchange(const Shape& shape, const Signature& signature, int tokens) const;

  std::shared_ptr<Window> window_;
  Limits limits_;
  bool shrink_, isolated_, peer_atomics_;
};

}  // namespace deep_ep
