// The core module's kernels, for a group on one node whose ranks all map each other's windows.
#include "transport/no_network.cuh"
// The network's definition must be included before the kernels.
#include "modules/kernels.cuh"
