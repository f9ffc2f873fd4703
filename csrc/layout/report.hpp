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
  int band;
  RankSet ranks;
  int rows, capacity;
  uint32_t abandon;  // Goes the other way: the host tells waiting kernels to stop.
  Signature ours, theirs;
};

// An expert id out of range. It was treated as -1 and the call went on.
struct BadExpert {
  uint32_t written;  // Stored last: how many records there have been.
  uint32_t read;     // How many the host has taken. Until it catches up, further bad ids go unrecorded.
  int token, experts;
  int64_t id;
};

// What a dispatch is about to receive.
struct Counts {
  uint64_t ticket;  // Stored last: the number that the host gave to this dispatch.
  int32_t rows, entries;
  int32_t per_expert[kMaxLocalExperts];
};

struct Report {
  Failure normal, low_latency;
  BadExpert bad_expert;
  Counts counts;
};

}  // namespace deep_ep
