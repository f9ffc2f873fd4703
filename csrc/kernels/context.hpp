// What every kernel needs in order to talk to peers, and to give up on them.
#pragma once

#include "layout/status.hpp"
#include "layout/trace.hpp"
#include "transport/group.hpp"

namespace deep_ep {

struct Context {
  Group group;
  Health* health;    // Of this call's mode: the two modes fail separately.
  Failure* failure;  // Likewise, in the report.
  HostStatus* status;
  uint64_t timeout_ns;
  bool shrink;  // A rank that times out is to be masked, which is no failure.
  Signature signature;
  TraceRing* trace;  // Of this call's mode, or null.
};

}  // namespace deep_ep
