// The core module's kernels: one node, whose ranks all map each other.
#include "transport/no_network.cuh"
// The network comes first.
#include "modules/kernels.cuh"
