// Plans and launches the low-latency kernels on one window. The Python caller checks the arguments and orders the
// calls.
#pragma once

#include "host/device.hpp"
#include "host/kernels.hpp"
#include "host/window.hpp"

namespace deep_ep {

// The kernels, grids and parameters of a call, worked out once for each shape. A launch adds only the tensors'
// addresses and the request id. A plan does not keep the window alive.
template <class Params>
struct Plan {
  struct Launch {
    Kernel<Params> kernel;
    Grid grid;
    Params params;  // Those of two launches differ only in how the send is divided.
  };

  int device;
  Launch send, receive;
  Launch waiting_send;  // For a send that may have to wait for peers, and so must not take all SMs.
  Launch both;          // The one kernel that does both halves.
};

class LowLatencyMode {
 public:
  // `shrink` masks a rank that times out instead of failing. `isolated` sends everything through the network, even
  // within the node. `peer_atomics` says that the GPUs can make atomic updates in each other's windows.
  LowLatencyMode(std::shared_ptr<Window> window, Limits limits, bool shrink, bool isolated, bool peer_atomics);

  Plan<LowLatencyDispatchParams> plan_dispatch(const Shape& shape, const Signature& signature, int tokens) const;
  Plan<LowLatencyCombineParams> plan_combine(const Shape& shape, const Signature& signature, int tokens) const;

  // Zeroes the low-latency state between two barriers. All unmasked ranks must call it.
  void clean(cudaStream_t stream, const Signature& signature) const;
  // Masks and unmasks ranks. Unless `status` is null, it receives a 1 for each rank that was masked before this call,
  // and a 0 for each other rank.
  void update_mask(cudaStream_t stream, const GroupSet& mask, const GroupSet& unmask, int32_t* status) const;

  // Reads the failure word on the device, and so waits for the stream.
  bool has_failed(cudaStream_t stream) const;

  void break_off(cudaStream_t stream, const Signature& signature, Cause cause) const {
    window_->break_off(stream, context(signature), cause);
  }

 private:
  LowLatencyState* state() const;
  Context context(const Signature& signature) const;
  // The parameters that dispatch and combine have in common.
  Exchange exchange(const Shape& shape, const Signature& signature, int tokens) const;

  std::shared_ptr<Window> window_;
  Limits limits_;
  bool shrink_, isolated_, peer_atomics_;
};

}  // namespace deep_ep
