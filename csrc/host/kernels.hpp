// The tables through which host code loads and launches the kernels. modules/kernels.cuh defines them for each module.
#pragma once

#include "host/cuda.hpp"
#include "kernels/low_latency/params.hpp"
#include "kernels/normal/params.hpp"
#include "kernels/transfers/params.hpp"

namespace deep_ep {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

// A kernel that takes one `Params`, in its variants without and with tracing. They may be the same function.
template <class Params>
struct Kernel {
  const void *plain, *traced;

  // Loads the code ahead of the first launch, where loading could wait for the whole GPU, or fail because the module
  // has no code for this architecture. A nonzero `shared_bytes` lets a block use that much shared memory in all.
  void load(int shared_bytes = 0) const {
    for (const void* function : {plain, traced}) {
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, function), "load the kernels");
      if (shared_bytes == 0) continue;
      check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_bytes - int(attributes.sharedSizeBytes)),
            "reserve shared memory");
    }
  }

  void launch(const Grid& grid, cudaStream_t stream, const Params& params) const {
    const void* function = params.context.trace ? traced : plain;
    void* arguments[] = {const_cast<Params*>(&params)};
    check(cudaLaunchKernel(function, grid.blocks, dim3(grid.threads), arguments, grid.shared_bytes, stream),
          "launch a kernel");
  }
};

struct CombineKernels {
  Kernel<CombineParams> by_element[3];
};

struct NormalKernels {
  Kernel<LayoutParams> layout;
  Kernel<OrdinalParams> ordinal;
  Kernel<MapParams> map;
  Kernel<RouteParams> route;
  Kernel<DispatchParams> dispatch[2];  // Indexed by RowForm, as is `combine`.
  Kernel<DispatchParams> mapped_dispatch;
  CombineKernels combine[3];
  Kernel<WeighParams> weigh[3];  // Indexed by Element.
};

// The kernels of a low-latency dispatch or combine (kernels/low_latency/halves.cuh).
template <class Params>
struct CallKernels {
  Kernel<Params> send, receive, both;

  void load() const { send.load(), receive.load(), both.load(); }
};

struct LowLatencyKernels {
  CallKernels<LowLatencyDispatchParams> dispatch;
  CallKernels<LowLatencyDispatchParams> dispatch_fp8[2];  // Indexed by the Element of the input, as is `combine`.
  CallKernels<LowLatencyCombineParams> combine[2];
  Kernel<CleanParams> clean;
  Kernel<MaskParams> mask;
};

struct TransferKernels {
  Kernel<MeetParams> meet;
  Kernel<SlotParams> push, stage, unstage, add, poison_sums;
};

struct DrainParams {
  Context context;
};

struct BreakOffParams {
  Context context;
  Cause cause;
};

struct ProbeParams {
  Context context;
  bool checks;  // False for the launch that writes the patterns, and true for the one that checks them.
};

extern const Kernel<ProbeParams> kProbeKernel;
extern const Kernel<DrainParams> kDrainKernel;
extern const Kernel<BreakOffParams> kBreakOffKernel;
extern const NormalKernels kNormalKernels;
extern const LowLatencyKernels kLowLatencyKernels;
extern const TransferKernels kTransferKernels;

}  // namespace deep_ep
