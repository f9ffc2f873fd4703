// The host's side of the nvshmem module's network. Python starts NVSHMEM and allocates from it.
#pragma once

namespace deep_ep {

// Makes the running NVSHMEM known to this module's kernels.
void join_network();

}  // namespace deep_ep
