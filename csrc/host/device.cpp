#include "host/device.hpp"

#include <algorithm>

#include "host/kernels.hpp"

namespace deep_ep {

// Drivers before 545 cannot answer. Assuming MPS is then the safe choice, since it only makes each rank use fewer SMs.
static bool may_run_under_mps(int device) {
  const auto mps_enabled = cudaDeviceAttr(133);  // The headers of CUDA 12.0 have no name for it.
  int enabled;
  if (cudaDeviceGetAttribute(&enabled, mps_enabled, device) == cudaSuccess) return enabled;
  cudaGetLastError();
  return true;
}

Limits query_limits(int device, int sharers, int physical_sms) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device), "query the GPU");
    return value;
  };
  // Processes that share a GPU are normally time-sliced. Under MPS they run at the same time, so each gets only a part
  // of the GPU: if some ranks' waiting blocks filled it, the rank that they wait for could never start.
  const int at_once = sharers > 1 && may_run_under_mps(device) ? sharers : 1;
  // MPS may already have limited this process to a part of the SMs, which must not be divided again.
  const int visible_sms = attribute(cudaDevAttrMultiProcessorCount);
  const int sms = std::clamp(std::max(physical_sms, visible_sms) / at_once, 1, visible_sms);
  // Under MPS a rank launches only one block for each of its SMs. The GPU spreads blocks over all SMs before it puts
  // two on one, and an SM that holds a block may be closed to other kernels.
  return {sms, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), size_t(attribute(cudaDevAttrL2CacheSize) / at_once),
          at_once > 1 ? sms : 2 * sms};
}

bool has_atomics_on(int device, int peer) {
  if (device == peer) return true;
  int supported;
  check(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, device, peer),
        "query a GPU's links");
  return supported;
}

bool orders_nic_writes(int device) {
  int ordering;
  check(cudaDeviceGetAttribute(&ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, device), "query the GPU");
  return ordering >= cudaGPUDirectRDMAWritesOrderingOwner;
}

void load_kernels(int device) {
  const DeviceGuard guard(device);
  const int shared_bytes = query_limits(device).shared_bytes;
  const NormalKernels& normal = kNormalKernels;
  normal.layout.load();
  normal.route.load();
  normal.ordinal.load();
  normal.map.load();
  normal.mapped_dispatch.load(shared_bytes);
  for (const auto& kernel : normal.weigh) kernel.load();
  for (const auto& kernel : normal.dispatch) kernel.load(shared_bytes);
  for (const CombineKernels& combine : normal.combine) {
    for (const auto& kernel : combine.by_element) kernel.load(shared_bytes);
  }

  const LowLatencyKernels& low_latency = kLowLatencyKernels;
  low_latency.dispatch.load();
  for (const auto& kernels : low_latency.dispatch_fp8) kernels.load();
  for (const auto& kernels : low_latency.combine) kernels.load();
  low_latency.clean.load();
  low_latency.mask.load();

  const TransferKernels& transfers = kTransferKernels;
  transfers.meet.load();
  for (const auto& kernel : {transfers.push, transfers.stage, transfers.unstage, transfers.add, transfers.poison_sums})
    kernel.load();
  kBreakOffKernel.load();
  kDrainKernel.load();
  kProbeKernel.load();
}

}  // namespace deep_ep
