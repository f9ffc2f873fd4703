// The parameter structs of the kernels that move redundant experts (transfers.cuh).
#pragma once

#include "kernels/context.hpp"

namespace deep_ep {

// What the spare slots of a node's ranks hold.
struct SlotMapping {
  const int32_t* experts;  // [local ranks][slots]: an expert's number within the node. Any other value means none.
  int slots;
  int local_experts;
};

struct SlotParams {
  static constexpr int kThreads = 1024;

  Context context;
  SlotMapping mapping;
  int64_t slot_bytes;
  byte* slots;  // [slots][slot_bytes], in this rank's window. Peers have theirs at the same place.
  byte* other;  // The caller's tensor, for the experts or for the slots, as each kernel says.
  Element slot_element, expert_element;  // Only for gradients.
};

struct MeetParams {
  Context context;
  bool is_first;  // True for the handshake that opens a transfer, and false for the one that closes it.
  // The rest is only for the trace, which counts a slot as one row.
  SlotMapping mapping;
  bool sends_slots;  // Whether this rank's slots travel, rather than its experts.
  uint32_t row_bytes;
};

}  // namespace deep_ep
