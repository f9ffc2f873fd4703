// The nvshmem module's kernels. They have the same sources as the core module's, and reach other nodes through NVSHMEM.
#include "transport/nvshmem.cuh"
// The network's definition must be included before the kernels.
#include "modules/kernels.cuh"

namespace deep_ep {

void join_network() { nvshmemx_init_attr(0, nullptr); }

}  // namespace deep_ep
