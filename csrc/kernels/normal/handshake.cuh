// Every normal-mode kernel opens with a handshake among all ranks. A peer's hello proves that its previous kernel has
// ended, so the ring may take a new shape, and it shows that the peer is making the same call.
#pragma once

#include "kernels/normal/trace.cuh"
#include "kernels/wait.cuh"

namespace deep_ep {

struct Call {
  uint64_t number;      // From 1.
  uint64_t last_stamp;  // Of earlier calls; the same on all ranks.
  int most_tokens;      // On any rank.
  bool ok;

  // The flag value that stands for step `index` of this call.
  __device__ uint64_t stamp(unsigned index) const { return last_stamp + 1 + index; }
};

__device__ inline uint64_t next_call_number(const Group& group) { return group.control().progress.calls + 1; }

// Where to write our greeting for `peer`: into its window, or else where open_call will put it from.
__device__ inline Greeting& greeting_for(const Group& group, uint64_t call, int peer) {
  return group.is_mapped(peer) ? *group.at(peer, &group.control().greetings[call % 2][group.rank()])
                               : link_control(group).greetings_out[call % 2][peer];
}

// What a kernel brings to the handshake.
struct Opening {
  bool traced;
  int tokens;
  uint64_t route = 0;
  int slots = 0;
  int greeting_bytes = sizeof(Hello);
  uint64_t start_ns = 0;  // If it has worked before the handshake.
};

namespace detail {

// Our greeting of two calls ago has been read, source and flag alike, since every peer has greeted us after that call.
__device__ inline void greet(const Group& group, const Hello& ours, int bytes) {
  Control& control = group.control();
  for (int band = 0; band < group.bands(); ++band) {
    if (const int peer = lane_rank(band); peer < group.size()) greeting_for(group, ours.call, peer).hello = ours;
  }
  release_writes();

  uint64_t* flag = control.arrived[ours.call % 2].from(group.rank());
  for (int band = 0; band < group.bands() && lane_rank(band) < group.size(); ++band) {
    const int peer = lane_rank(band);
    if (group.is_mapped(peer)) {
      signal_word(group, flag, peer, ours.call);
    } else {
      network::put_by_thread(&control.greetings[ours.call % 2][group.rank()], &greeting_for(group, ours.call, peer),
                             bytes, {flag, ours.call}, group.directory.pe[peer]);
    }
  }
}

__device__ inline Call shake_hands(const Context& context, const Opening& opening) {
  const Group& group = context.group;
  Control& control = group.control();
  Call call{next_call_number(group), control.progress.stamps, 0, false};
  const Span span = opening.slots ? kSecondSpan : kFirstSpan;
  const bool records = opening.traced && blockIdx.x == 0;
  const uint64_t record =
      records ? enter_record(context, call.number, opening.route, opening.tokens, span, opening.start_ns) : 0;
  if (lanes_where(has_failed(context))) return call;

  const Hello ours{context.signature, call.number, opening.route, opening.slots, opening.tokens};
  if (blockIdx.x == 0) greet(group, ours, opening.greeting_bytes);

  Stopwatch watch(context, opening.traced, span, record, false);
  for (int band = 0; band < group.bands(); ++band) {
    const RankSet ranks = group.everyone_in(band);
    const bool came =
        wait(context, control.arrived[call.number % 2].bands[band], ranks, call.number, {nullptr, band}, watch);
    watch.lap(lane_rank(band));
    if (!came) return call;

    const Greeting* greetings = control.greetings[call.number % 2] + band * kWarpSize;
    const Hello theirs = ranks.has(lane()) ? greetings[lane()].hello : ours;
    const bool agrees = theirs.signature == ours.signature && theirs.route == ours.route && theirs.slots == ours.slots;
    if (const unsigned others = lanes_where(!agrees)) {
      fail_by_mismatch(context, band, {others}, greetings[lowest_bit(others)].hello);
      return call;
    }
    call.most_tokens = max(call.most_tokens, __reduce_max_sync(kAllLanes, theirs.tokens));
  }
  call.ok = true;
  return call;
}

}  // namespace detail

// By every block. The hello also publishes what block 0 has written into the greetings so far.
__device__ inline Call open_call(const Context& context, const Opening& opening) {
  __shared__ Call call;
  __syncthreads();
  if (warp() == 0) {
    const Call result = detail::shake_hands(context, opening);
    if (lane() == 0) call = result;
  }
  __syncthreads();
  return call;
}

// By every block. The last one to finish prepares for the next call. If this call failed, that block alone is told so,
// and can spoil the outputs with nobody else still writing them.
[[nodiscard]] __device__ inline bool close_call(const Context& context, const Call& call, bool traced,
                                                uint64_t stamps_used, Span span = kFirstSpan) {
  Progress& progress = context.group.control().progress;
  bool must_poison = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // Our outputs, and our failure if any, before our count.
    if (atomicAdd(&progress.blocks_done, 1) == gridDim.x - 1) {
      __threadfence();  // The other blocks' likewise.
      progress.blocks_done = progress.producer_claims = progress.consumer_claims = progress.link_claims = 0;
      progress.calls = call.number;
      progress.stamps = call.last_stamp + stamps_used;
      must_poison = has_failed(context);
      if (traced) leave_record(context, span, must_poison);
    }
  }
  return __syncthreads_or(must_poison);
}

// A dispatch or combine uses a stamp for each unit that any rank's ring could carry.
[[nodiscard]] __device__ inline bool close_transfer(const Transfer& p, const Call& call, bool traced) {
  const uint64_t links = kAcrossNodes ? p.context.group.directory.most_links : 1;
  return close_call(p.context, call, traced, links * call.most_tokens * p.packet.pieces, kSecondSpan);
}

}  // namespace deep_ep
