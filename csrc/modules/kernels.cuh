// Instantiates the kernels, and defines the tables that host/kernels.hpp declares. A module's .cu file includes this
// after its definition of transport/network.cuh.
#pragma once

#include "host/kernels.hpp"
#include "kernels/low_latency/combine.cuh"
#include "kernels/low_latency/dispatch_receive.cuh"
#include "kernels/low_latency/dispatch_send.cuh"
#include "kernels/normal/combine.cuh"
#include "kernels/normal/dispatch.cuh"
#include "kernels/normal/layout.cuh"
#include "kernels/normal/route.cuh"
#include "kernels/normal/weigh.cuh"
#include "kernels/probe.cuh"
#include "modules/data_path.cuh"

namespace deep_ep {

template <class Params>
static Kernel<Params> kernel(void (*plain)(Params), void (*traced)(Params) = nullptr) {
  return {reinterpret_cast<const void*>(plain), reinterpret_cast<const void*>(traced ? traced : plain)};
}

// Instantiates a kernel twice: without and with tracing, which is its first template parameter.
#define DEEP_EP_TRACEABLE(name, ...) kernel(name<false, ##__VA_ARGS__>, name<true, ##__VA_ARGS__>)

template <class Placement>
static CombineKernels combine_kernels() {
  return {{DEEP_EP_TRACEABLE(combine_kernel, __nv_bfloat16, Placement, DataPath::SumSink),
           DEEP_EP_TRACEABLE(combine_kernel, __half, Placement, DataPath::SumSink),
           DEEP_EP_TRACEABLE(combine_kernel, float, Placement, DataPath::SumSink)}};
}

const NormalKernels kNormalKernels = {
    kernel(layout_kernel<DataPath::Routing>),
    kernel(ordinal_kernel),
    kernel(route_kernel<DataPath::Routing>),
    {DEEP_EP_TRACEABLE(dispatch_kernel, Compact, DataPath::RowSource),
     DEEP_EP_TRACEABLE(dispatch_kernel, Expanded, DataPath::RowSource)},
    {combine_kernels<Compact>(), combine_kernels<Expanded>(), combine_kernels<Summed>()},
    {kernel(weigh_kernel<__nv_bfloat16>), kernel(weigh_kernel<__half>), kernel(weigh_kernel<float>)},
};

const LowLatencyKernels kLowLatencyKernels = {
    DEEP_EP_TRACEABLE(dispatch_send_kernel, void, DataPath::Delivery),
    {DEEP_EP_TRACEABLE(dispatch_send_kernel, __nv_bfloat16, DataPath::Delivery),
     DEEP_EP_TRACEABLE(dispatch_send_kernel, __half, DataPath::Delivery)},
    DEEP_EP_TRACEABLE(dispatch_receive_kernel, DataPath::Delivery),
    DEEP_EP_TRACEABLE(combine_send_kernel, DataPath::Delivery),
    {DEEP_EP_TRACEABLE(combine_receive_kernel, __nv_bfloat16, DataPath::Delivery),
     DEEP_EP_TRACEABLE(combine_receive_kernel, __half, DataPath::Delivery)},
    kernel(clean_kernel),
    kernel(mask_kernel),
};

#undef DEEP_EP_TRACEABLE

// Waits until this rank's puts have landed. Launched as one warp.
__global__ void drain_kernel(DrainParams) { network::quiet(); }

// Fails the mode in place of a call that the host cannot finish, and tells the peers why. Launched as one warp.
__global__ void break_off_kernel(const __grid_constant__ BreakOffParams p) { fail_and_tell(p.context, {p.cause}); }

const Kernel<ProbeParams> kProbeKernel = kernel(probe_kernel);
const Kernel<DrainParams> kDrainKernel = kernel(drain_kernel);
const Kernel<BreakOffParams> kBreakOffKernel = kernel(break_off_kernel);

}  // namespace deep_ep
