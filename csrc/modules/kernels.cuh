// Instantiates the kernels. A module's .cu file includes this after its network.
#pragma once

#include "host/kernels.hpp"
#include "kernels/low_latency/combine.cuh"
#include "kernels/low_latency/dispatch_receive.cuh"
#include "kernels/low_latency/dispatch_send.cuh"
#include "kernels/normal/combine.cuh"
#include "kernels/normal/count.cuh"
#include "kernels/normal/dispatch.cuh"
#include "kernels/normal/layout.cuh"
#include "kernels/normal/ordinals.cuh"
#include "kernels/normal/place.cuh"

namespace deep_ep {

template <class Params>
static Kernel<Params> kernel(void (*function)(Params)) {
  return {reinterpret_cast<const void*>(function)};
}

template <class Placement>
static TransferKernels transfer_kernels() {
  return {kernel(dispatch_kernel<Placement>),
          {kernel(combine_kernel<__nv_bfloat16, Placement>), kernel(combine_kernel<__half, Placement>),
           kernel(combine_kernel<float, Placement>)}};
}

const NormalKernels kNormalKernels = {
    kernel(layout_kernel),
    kernel(ordinal_kernel),
    kernel(count_kernel),
    kernel(place_kernel),
    {transfer_kernels<Compact>(), transfer_kernels<Expanded>()},
};

const LowLatencyKernels kLowLatencyKernels = {
    kernel(dispatch_send_kernel<void>),
    {kernel(dispatch_send_kernel<__nv_bfloat16>), kernel(dispatch_send_kernel<__half>)},
    kernel(dispatch_receive_kernel),
    kernel(combine_send_kernel),
    {kernel(combine_receive_kernel<__nv_bfloat16>), kernel(combine_receive_kernel<__half>)},
    kernel(clean_kernel),
    kernel(mask_kernel),
};

__global__ void drain_kernel(DrainParams) { network::quiet(); }

const Kernel<DrainParams> kDrainKernel = kernel(drain_kernel);

}  // namespace deep_ep
