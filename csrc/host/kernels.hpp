// The kernels, as host code sees them. Each native module defines them under modules/.
#pragma once

#include "host/cuda.hpp"
#include "kernels/low_latency/params.hpp"
#include "kernels/normal/params.hpp"

namespace deep_ep {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <class Params>
struct Kernel {
  const void *plain, *traced;

  // Loads the code now: on first launch that could wait for the whole GPU, or fail for want of an architecture.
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

struct TransferKernels {
  Kernel<DispatchParams> dispatch;
  Kernel<CombineParams> combine[3];  // By Element.
};

struct NormalKernels {
  Kernel<LayoutParams> layout;
  Kernel<OrdinalParams> ordinal;
  Kernel<CountParams> count;
  Kernel<PlaceParams> place;
  TransferKernels transfer[2];  // Compact, and expanded.
};

struct LowLatencyKernels {
  Kernel<LowLatencyDispatchParams> dispatch_send;
  Kernel<LowLatencyDispatchParams> dispatch_send_fp8[2];  // By Element.
  Kernel<LowLatencyDispatchParams> dispatch_receive;
  Kernel<LowLatencyCombineParams> combine_send;
  Kernel<LowLatencyCombineParams> combine_receive[2];  // By Element.
  Kernel<CleanParams> clean;
  Kernel<MaskParams> mask;
};

struct DrainParams {
  Context context;
};

extern const Kernel<DrainParams> kDrainKernel;
extern const NormalKernels kNormalKernels;
extern const LowLatencyKernels kLowLatencyKernels;

}  // namespace deep_ep
