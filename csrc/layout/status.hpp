// The host status: what kernels tell the host through mapped host memory, which the host can read without waiting for
// the GPU. In each record a kernel stores one field last, after a release fence. A host that sees that field can read
// the others.
#pragma once

#include "layout/control.hpp"

namespace deep_ep {

enum class Cause : uint32_t {
  kNone,
  kTimeout,      // `ranks` did not answer in time.
  kMismatch,     // `ranks` made a different call from the reporter's.
  kOverflow,     // `rows` rows were to arrive, but the outputs have room for only `output_rows`.
  kAbandoned,    // The host gave up on the call, for example after Ctrl-C.
  kOverwritten,  // The caller wrote into the low-latency region and did not clean it afterwards.
  kOutOfMemory,  // The host could not allocate the call's tensors.
};

// The first failure of a mode. After it, that mode's kernels no longer wait for peers and only poison their outputs.
struct Failure {
  Cause cause;     // Stored last.
  int reporter;    // The rank that noticed. If that is a peer, `rows`, `output_rows` and `theirs` are not set.
  int rank_block;  // The rank block that `ranks` refers to.
  RankSet ranks;
  int rows, output_rows;
  uint32_t abandon;        // The one field that the host writes for the kernels: a Cause for which to stop waiting.
  Signature ours, theirs;  // This rank's signature and, after a mismatch, that of the first of `ranks`.
};

// An invalid number in one of the caller's tensors. The call still finished, and wrote nothing out of bounds.
//
//   kNoSuchExpert     token `row` names expert `value`, but there are only `limit` experts
//   kRepeatedExpert   token `row` names expert `value` more than once
//   kNoSuchRow        row `row` of the source metadata names input row `value`, but the input has `limit` rows
//   kTooManyRows      row `row` of the source metadata names `value` rows, but the token has `limit` local experts
struct BadInput {
  enum Kind { kNoSuchExpert, kRepeatedExpert, kNoSuchRow, kTooManyRows };

  Kind kind;
  int row, limit;
  int64_t value;
};

// Holds one bad input at a time. Until the host has taken it, further bad inputs are not recorded.
struct BadInputRecord {
  uint32_t written;  // Stored last: how many records kernels have written.
  uint32_t read;     // How many records the host has taken.
  BadInput entry;
};

// What a dispatch is about to receive. The route kernel writes it, so that the host can allocate the outputs.
struct ReceiveCounts {
  uint64_t request_id;     // Stored last: the number that the host gave to this dispatch.
  int32_t rows, entries;   // As in RouteSummary.
  int32_t bad_input_rank;  // The lowest rank that found invalid expert ids, or kMaxRanks if none did.
  int32_t per_expert[kMaxLocalExperts];
};

struct HostStatus {
  Failure normal, low_latency;
  BadInputRecord bad_input;
  ReceiveCounts counts;
  RankSet failed_probes;  // The result of probe_kernel.
};

}  // namespace deep_ep
