// The nvshmem module's kernels: the same, with NVSHMEM to reach other nodes.
#include "transport/nvshmem.cuh"
// The network comes first.
#include "modules/kernels.cuh"

namespace deep_ep {

void join_network() { nvshmemx_init_attr(0, nullptr); }

}  // namespace deep_ep
