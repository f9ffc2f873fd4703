// Launches the transfers of redundant experts on one window (kernels/transfers/transfers.cuh). The Python caller checks
// the arguments, and places the slots in the window. The window's GPU must be the current one.
#pragma once

#include <algorithm>
#include <vector>

#include "host/kernels.hpp"
#include "host/window.hpp"

namespace deep_ep {

// One tensor for the slots, and its counterpart for the experts.
struct SlotTensors {
  byte *slots, *experts;
  int64_t slot_bytes;
  size_t offset;  // Where in the ring's memory the slots lie, or are staged if `slots` points elsewhere.
};

class ExpertTransfer {
 public:
  ExpertTransfer(const Window& window, cudaStream_t stream, const Signature& signature, SlotMapping mapping, int blocks)
      : ring_(window.ring()),
        context_(window.context(signature)),
        stream_(stream),
        mapping_(mapping),
        blocks_(blocks) {}

  void copy_weights(const std::vector<SlotTensors>& all) const {
    int64_t bytes = 0;
    for (const SlotTensors& each : all) bytes += each.slot_bytes;
    meet(true, false, bytes);
    for (const SlotTensors& each : all) launch(kTransferKernels.push, each, each.experts);
    meet(false);
    for (const SlotTensors& each : all) launch(kTransferKernels.unstage, each, each.slots);
  }

  void add_gradients(const SlotTensors& tensors, Element of_slots, Element of_experts) const {
    if (tensors.slots != ring_ + tensors.offset) launch(kTransferKernels.stage, tensors, tensors.slots);
    meet(true, true, tensors.slot_bytes);
    launch(kTransferKernels.add, tensors, tensors.experts, of_slots, of_experts);
    meet(false);
    launch(kTransferKernels.poison_sums, tensors, tensors.experts, of_slots, of_experts);
  }

 private:
  void meet(bool is_first, bool sends_slots = false, int64_t row_bytes = 0) const {
    const uint32_t traced_bytes = std::min<int64_t>(row_bytes, UINT32_MAX);
    kTransferKernels.meet.launch({1, kWarpSize}, stream_, {context_, is_first, mapping_, sends_slots, traced_bytes});
  }

  void launch(const Kernel<SlotParams>& kernel, const SlotTensors& tensors, byte* other, Element of_slots = {},
              Element of_experts = {}) const {
    kernel.launch({dim3(blocks_), SlotParams::kThreads}, stream_,
                  {context_, mapping_, tensors.slot_bytes, ring_ + tensors.offset, other, of_slots, of_experts});
  }

  byte* ring_;
  Context context_;
  cudaStream_t stream_;
  SlotMapping mapping_;
  int blocks_;
};

}  // namespace deep_ep
