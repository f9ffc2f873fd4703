// What kernels tell the host, through mapped host memory that it can read without waiting for the GPU. Each record has
// one field that is stored last, behind a fence, and makes the others valid.
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

enum class Cause : uint32_t {
  kNone,
  kTimeout,      // `ranks` did not answer.
  kMismatch,     // `ranks` made another call than we did.
  kOverflow,     // `rows` arrived, and the outputs have room for `capacity`.
  kAbandoned,    // The host gave up the call.
  kOverwritten,  // The caller has used the low-latency region, and not cleaned it.
};

// The first failure of a mode, after which its kernels only spoil their outputs.
struct Failure {
  Cause cause;   // Stored last.
  int reporter;  // The rank that noticed. If it is not us, `rows`, `capacity` and `theirs` are unknown.
  int rank_block;
  RankSet ranks;
  int rows, capacity;
  uint32_t abandon;  // Goes the other way: the host tells waiting kernels to stop.
  Signature ours, theirs;
};

// A number in one of the caller's tensors that makes no sense. The call went on, and wrote nothing out of bounds.
struct BadInput {
  enum Kind { kNoSuchExpert, kRepeatedExpert, kNoSuchRow, kTooManyRows };

  Kind kind;
  int row, limit;
  int64_t value;
};

struct BadInputRecord {
  uint32_t written;  // Stored last: how many records there have been.
  uint32_t read;     // How many the host has taken. Until it catches up, further bad entries go unrecorded.
  BadInput entry;
};

// What a dispatch is about to receive.
struct ReceiveCounts {
  uint64_t request_id;  // Stored last: the number that the host gave to this dispatch.
  int32_t rows, entries;
  int32_t per_expert[kMaxLocalExperts];
};

struct HostStatus {
  Failure normal, low_latency;
  BadInputRecord bad_input;
  ReceiveCounts counts;
};

}  // namespace deep_ep
