// Instantiates the kernels, and defines the tables that host/kernels.hpp declares. A module's .cu file includes this
// after its definition of transport/network.cuh.
#pragma once

#include "host/kernels.hpp"
#include "kernels/low_latency/combine.cuh"
#include "kernels/low_latency/dispatch_receive.cuh"
#include "kernels/low_latency/dispatch_send.cuh"
#include "kernels/low_latency/halves.cuh"
#include "kernels/normal/combine.cuh"
#include "kernels/normal/dispatch.cuh"
#include "kernels/normal/layout.cuh"
#include "kernels/normal/map.cuh"
#include "kernels/normal/route.cuh"
#include "kernels/normal/weigh.cuh"
#include "kernels/probe.cuh"
#include "kernels/transfers/transfers.cuh"
#include "modules/data_path.cuh"

namespace deep_ep {

template <class Params>
static Kernel<Params> kernel(void (*plain)(Params), void (*traced)(Params) = nullptr) {
  return {reinterpret_cast<const void*>(plain), reinterpret_cast<const void*>(traced ? traced : plain)};
}

// Instantiates a kernel twice: without and with tracing, which is its first template parameter.
#define DEEP_EP_TRACEABLE(name, ...) kernel(name<false, ##__VA_ARGS__>, name<true, ##__VA_ARGS__>)

// To keep the wheels small, fp16 and fp32 have only the kernel that can trace, which also runs without a trace.
template <class Placement>
static CombineKernels combine_kernels() {
  return {{DEEP_EP_TRACEABLE(combine_kernel, __nv_bfloat16, Placement, DataPath::SumSink),
           kernel(combine_kernel<true, __half, Placement, DataPath::SumSink>),
           kernel(combine_kernel<true, float, Placement, DataPath::SumSink>)}};
}

const NormalKernels kNormalKernels = {
    kernel(layout_kernel<DataPath::Routing>),
    kernel(ordinal_kernel),
    kernel(map_kernel),
    kernel(route_kernel<DataPath::Routing>),
    {DEEP_EP_TRACEABLE(dispatch_kernel, Compact, DataPath::RowSource),
     DEEP_EP_TRACEABLE(dispatch_kernel, Expanded, DataPath::RowSource)},
    DEEP_EP_TRACEABLE(dispatch_kernel, Mapped, DataPath::RowSource),
    {combine_kernels<Compact>(), combine_kernels<Expanded>(), combine_kernels<Summed>()},
    {kernel(weigh_kernel<__nv_bfloat16>), kernel(weigh_kernel<__half>), kernel(weigh_kernel<float>)},
};

template <class Send, class Receive>
static CallKernels<typename Send::Params> call_kernels() {
  return {DEEP_EP_TRACEABLE(send_kernel, Send), DEEP_EP_TRACEABLE(receive_kernel, Receive),
          kernel(call_kernel<Send, Receive>)};
}

template <class T>
static auto low_latency_dispatch() {
  return call_kernels<DispatchSend<T, DataPath::Delivery>, DispatchReceive<DataPath::Delivery>>();
}

template <class T>
static auto low_latency_combine() {
  return call_kernels<CombineSend<DataPath::Delivery>, CombineReceive<T, DataPath::Delivery>>();
}

const LowLatencyKernels kLowLatencyKernels = {
    low_latency_dispatch<void>(),
    {low_latency_dispatch<__nv_bfloat16>(), low_latency_dispatch<__half>()},
    {low_latency_combine<__nv_bfloat16>(), low_latency_combine<__half>()},
    kernel(clean_kernel),
    kernel(mask_kernel),
};

#undef DEEP_EP_TRACEABLE

const TransferKernels kTransferKernels = {
    kernel(meet_kernel),    kernel(push_kernel), kernel(stage_kernel),
    kernel(unstage_kernel), kernel(add_kernel),  kernel(poison_sums_kernel),
};

// Waits until this rank's puts have landed. Launched as one warp.
__global__ void drain_kernel(DrainParams) { network::quiet(); }

// Fails the mode in place of a call that the host cannot finish, and tells the peers why. Launched as one warp.
__global__ void break_off_kernel(const __grid_constant__ BreakOffParams p) { fail_and_tell(p.context, {p.cause}); }

const Kernel<ProbeParams> kProbeKernel = kernel(probe_kernel);
const Kernel<DrainParams> kDrainKernel = kernel(drain_kernel);
const Kernel<BreakOffParams> kBreakOffKernel = kernel(break_off_kernel);

}  // namespace deep_ep
