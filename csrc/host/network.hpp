// The host's side of the nvshmem module's network. Python starts NVSHMEM and allocates from its heap.
#pragma once

namespace deep_ep {

// Connects this module's kernels to NVSHMEM, which must already be running.
void join_network();

}  // namespace deep_ep
