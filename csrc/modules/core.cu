// The kernels of the core module, whose peers are reached through mapped memory.
#include "host/kernels.hpp"
#include "kernels/combine.cuh"
#include "kernels/dispatch.cuh"
#include "kernels/layout.cuh"
#include "kernels/route.cuh"

namespace deep_ep {

template <class Params>
static Kernel<Params> kernel(void (*function)(Params)) {
  return {reinterpret_cast<const void*>(function)};
}

const NormalKernels kNormalKernels = {
    kernel(layout_kernel),
    kernel(count_kernel),
    kernel(place_kernel),
    kernel(dispatch_kernel),
    {kernel(combine_kernel<__nv_bfloat16>), kernel(combine_kernel<__half>), kernel(combine_kernel<float>)},
};

}  // namespace deep_ep
