// The kernels that run the two halves of a low-latency dispatch or combine. A call with a hook launches send_kernel and
// later receive_kernel. Any other call launches only call_kernel, which saves the host a launch. That kernel has no
// traced variant, to keep the wheels small, so a traced call is two kernels as well.
//
// `Send` and `Receive` are the structs of dispatch_send.cuh, dispatch_receive.cuh and combine.cuh.
#pragma once

#include "kernels/low_latency/control_warp.cuh"

namespace deep_ep {

// Each block does one share.
template <bool kTraced, class Send>
__global__ void __launch_bounds__(with_control_warp(Send::kMaxWorkers), Send::kBlocksPerSm)
    send_kernel(const __grid_constant__ typename Send::Params p) {
  __shared__ ControlChannel channel;
  Send::template run<kTraced>(p, channel, {blockIdx.x, gridDim.x});
}

template <bool kTraced, class Receive>
__global__ void __launch_bounds__(with_control_warp(Receive::kMaxWorkers), Receive::kBlocksPerSm)
    receive_kernel(const __grid_constant__ typename Receive::Params p) {
  __shared__ ControlChannel channel;
  Receive::template run<kTraced>(p, channel);
}

namespace detail {

// Adds 1 to `claimed_shares` or `sent_shares`, and returns the old value. A call_kernel adds to each once for every
// share and once for every block, which wraps it around to 0 for the next call. Called by one thread.
__device__ inline unsigned count_share_or_block(const Exchange& p, uint32_t* counter) {
  return atomicInc(counter, p.shares + gridDim.x - 1);
}

// Returns the next share that no block has taken, whose index is `p.shares` or more if none is left. Called by the
// whole block. The barriers of the share's send keep the next claim from replacing an index that is still being read.
__device__ inline Share claim_share(const Exchange& p, ControlChannel& channel) {
  if (is_worker()) return {channel.await_share(), p.shares};
  const unsigned index = lane() == 0 ? count_share_or_block(p, &p.context.group.own->claimed_shares) : 0;
  channel.publish_share(index);
  return {from_lane(0, index), p.shares};
}

// Waits until all shares are done, so that the receive finds this rank's state as it would after send_kernel. The wait
// needs no time-out of its own: every share has a running block, whose waits for peers are bounded. Called by the
// control warp.
__device__ inline void await_shares(const Exchange& p) {
  uint32_t* sent = &p.context.group.own->sent_shares;
  uint64_t since_ns = 0;
  const auto is_sent = [&] { return lane() == 0 && load_acquire_gpu(sent) >= p.shares; };
  spin(RankSet::only(0), 0, since_ns, is_sent, [](RankSet) { return false; });
  if (lane() == 0) count_share_or_block(p, sent);
}

}  // namespace detail

// Blocks claim the shares of the send, and wait for peers only when none is left. So one resident block is enough to
// finish the send, as it must be when another buffer's call is waiting on the other SMs.
template <class Send, class Receive>
__global__ void __launch_bounds__(with_control_warp(Receive::kMaxWorkers), 1)
    call_kernel(const __grid_constant__ typename Send::Params p) {
  static_assert(Send::kMaxWorkers <= Receive::kMaxWorkers);
  __shared__ ControlChannel channel;
#pragma unroll 1
  for (Share share; (share = detail::claim_share(p, channel)).index < p.shares;) {
    Send::template run<false>(p, channel, share);
    if (!is_worker() && lane() == 0) detail::count_share_or_block(p, &p.context.group.own->sent_shares);
  }
  if (!is_worker()) detail::await_shares(p);
  Receive::template run<false>(p, channel);
}

}  // namespace deep_ep
