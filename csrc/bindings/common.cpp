// Binds everything that the core and nvshmem modules have in common.
#include "bindings/bindings.hpp"
#include "host/kernels.hpp"

namespace deep_ep {

// For the wheel audit. Maps each kernel to its most threads, its most dynamic shared memory, and the number of its
// blocks that must fit on one SM. Normal-mode dispatch and combine are left out, because their geometry gives theirs.
static py::dict launch_bounds() {
  using Dispatch = LowLatencyDispatchParams;
  using Combine = LowLatencyCombineParams;
  py::dict bounds;
  const auto add = [&](const char* kernel, int threads, int shared_bytes = 0, int blocks = 1) {
    bounds[kernel] = py::make_tuple(threads, shared_bytes, blocks);
  };
  add("layout", LayoutParams::kThreads);
  for (const char* kernel : {"push", "stage", "unstage", "add", "poison_sums"}) add(kernel, SlotParams::kThreads);
  add("probe", kBitmapWords);
  add("weigh", WeighParams::kThreads);
  for (const char* kernel : {"ordinal", "map", "route"}) add(kernel, kRoutingThreads);
  add("dispatch_send", with_control_warp(Dispatch::kMaxSendWorkers), Dispatch::router_shared_bytes(kMaxLocalExperts),
      Dispatch::kSendBlocksPerSm);
  add("dispatch_receive", with_control_warp(Dispatch::kMaxReceiveWorkers));
  add("dispatch_call", with_control_warp(Dispatch::kMaxReceiveWorkers),
      Dispatch::router_shared_bytes(kMaxLocalExperts));
  add("combine_call", with_control_warp(Combine::kMaxReceiveWorkers));
  add("combine_send", with_control_warp(Combine::kMaxSendWorkers));
  add("combine_receive", with_control_warp(Combine::kMaxReceiveWorkers));
  for (const char* kernel : {"meet", "clean", "mask", "drain", "break_off"}) add(kernel, kWarpSize);
  return bounds;
}

void bind_common(py::module_& module) {
  module.attr("version") = DEEP_EP_VERSION;
  module.attr("architectures") = DEEP_EP_ARCHITECTURES;
  module.attr("has_sm90_features") = bool(DEEP_EP_HAS_SM90_FEATURES);
  module.attr("across_nodes") = kAcrossNodes;
  module.attr("cuda_version") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.def("launch_bounds", &launch_bounds);
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);
  bind_window(module);
  bind_normal(module);
  bind_geometry(module);
  bind_low_latency(module);
  bind_transfers(module);
  bind_keys(module);
  bind_trace(module);
}

}  // namespace deep_ep
