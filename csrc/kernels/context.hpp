// The part of every kernel's parameter that it needs to reach its peers, to stop waiting for them, and to report why.
//
// Normal mode and low-latency mode fail and are traced separately, so `health`, `failure` and `trace` point to the
// objects of the mode that this call belongs to.
#pragma once

#include "layout/status.hpp"
#include "layout/trace.hpp"
#include "transport/group.hpp"

namespace deep_ep {

struct Context {
  Group group;
  Health* health;      // In the window: whether the mode has failed, here or on a peer.
  Failure* failure;    // Inside `status`: the details of the mode's first failure.
  HostStatus* status;  // In mapped host memory, which the host reads without waiting for the GPU.
  uint64_t timeout_ns;
  // How long a warp sleeps between two polls, when it waits for a call to open and when it waits for a slot.
  unsigned opening_nap_ns, slot_nap_ns;
  bool shrink;          // If set, a rank that times out is masked, and the call continues without it.
  Signature signature;  // The operation and its sizes, which must be the same on all ranks.
  TraceRing* trace;     // Null unless the buffer is being traced.
};

}  // namespace deep_ep
