// The nvshmem module's kernels. They have the same sources as the core module's, and reach other nodes through NVSHMEM.
#include "transport/nvshmem.cuh"
// The network's definition must be included before the kernels.
#include "modules/kernels.cuh"

namespace deep_ep {

void join_network() {
  if (const int status = nvshmemx_init_attr(0, nullptr))
    throw std::runtime_error("NVSHMEM could not set up the kernels' state; its status is " + std::to_string(status));
}

}  // namespace deep_ep
