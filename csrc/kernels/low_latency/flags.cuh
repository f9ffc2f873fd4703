// How a rank tells another that a send is complete.
//
// On a mapped rank the flag is simply stored, behind the data. Over the network nothing keeps it behind, and a fence
// would hold the kernel until all data had landed. So there every put adds 1 to the flag, and the last adds whatever is
// then missing to the call's number << kPutBits. In whichever order they land, the number appears only with them all.
#pragma once

#include "kernels/low_latency/params.hpp"
#include "transport/signal.cuh"

namespace deep_ep {

// By one thread. The number in the flag that `source` would set for `call`.
__device__ inline uint64_t latest_send(Ledger& ledger, uint64_t call, int source) {
  return load_acquire(ledger.sent(call, source)) >> Ledger::kPutBits;
}

// Sends data of the current call to a remote rank, from the staging area.
__device__ inline void put_counted(const Exchange& p, uint64_t call, int target, void* to, const void* from,
                                   int bytes) {
  const Group& group = p.context.group;
  Ledger& ledger = p.region.ledger();
  if (lane() == 0) fetch_add(ledger.added(call, target), 1);
  release_writes();  // The staged bytes, to the network card.
  network::put_by_warp(to, from, bytes, {ledger.sent(call, group.rank()), 1, network::Signal::kAdd},
                       group.directory.pe[target]);
}

// By one thread, which has acquired the count of puts. The signal that completes `call` on a remote rank.
__device__ inline network::Signal balance(const Group& group, Ledger& ledger, uint64_t call, int target) {
  const uint64_t total = call << Ledger::kPutBits, missing = total - load_relaxed(ledger.added(call, target));
  store_relaxed(ledger.added(call, target), total);
  return {ledger.sent(call, group.rank()), missing, network::Signal::kAdd};
}

// By one thread.
__device__ inline void raise_flag(const Group& group, Ledger& ledger, uint64_t call, int target) {
  if (group.is_mapped(target)) {
    store_relaxed(group.at(target, ledger.sent(call, group.rank())), call << Ledger::kPutBits);
  } else {
    network::signal(balance(group, ledger, call, target), group.directory.pe[target]);
  }
}

}  // namespace deep_ep
