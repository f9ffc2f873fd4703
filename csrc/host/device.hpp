// What a GPU offers.
#pragma once

#include <cstddef>

namespace deep_ep {

struct Limits {
  int sms;
  int shared_bytes;  // For one block.
  size_t l2_bytes;
  int blocks;  // That may wait for peers at once, if each needs no more than half an SM.
};

// What each of `sharers` ranks on this GPU may count on.
Limits query_limits(int device, int sharers = 1);

// Whether `device` can make atomic updates in the memory of `peer`.
bool has_atomics_on(int device, int peer);

// Before the first launch on a device.
void load_kernels(int device);

}  // namespace deep_ep
