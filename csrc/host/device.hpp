// Queries a GPU's resources and abilities, and loads the kernels onto it.
#pragma once

#include <cstddef>

namespace deep_ep {

// The resources of a GPU that one rank may use.
struct Limits {
  int sms;
  int shared_bytes;  // The most shared memory of one block.
  size_t l2_bytes;
  int blocks;  // How many blocks may wait for peers at the same time, if each needs at most half an SM.
};

// Returns what each rank can count on when `sharers` ranks use this GPU. `physical_sms` are those of the whole GPU, or
// 0 if that is not known.
Limits query_limits(int device, int sharers = 1, int physical_sms = 0);

// Whether `device` can make atomic updates in the memory of `peer`.
bool has_atomics_on(int device, int peer);

// Whether a kernel that runs on `device` sees the writes of a NIC in the order in which they were made.
bool orders_nic_writes(int device);

// Must be called before the first launch on a device.
void load_kernels(int device);

}  // namespace deep_ep
