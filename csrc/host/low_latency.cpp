#include "host/low_latency.hpp"

#include <algorithm>

namespace deep_ep {

namespace {

// Every block has a control warp besides its `workers` worker warps.
Grid grid_of(int blocks, int workers, int shared_bytes = 0) {
  return {dim3(blocks), (workers + 1) * kWarpSize, shared_bytes};
}

// Gives each work item its own warp if the SMs have room. A small number of items is spread over many SMs, because a
// single SM would be slow to move them.
Grid grid_for_items(size_t items, int sms, int most_workers) {
  constexpr int kMinWorkers = 8;
  const int workers = std::clamp<size_t>(ceil_div<size_t>(items, sms), kMinWorkers, most_workers);
  return grid_of(std::clamp<size_t>(ceil_div<size_t>(items, workers), 1, sms), workers);
}

// A receive's blocks wait for peers, and leave no room on their SMs. If they took all of them, another buffer's send on
// another stream could not start, and a peer that runs the two calls in the opposite order would wait for it for ever.
// Under MPS, where `blocks` equals `sms`, a rank has only a share of the SMs anyway.
int receive_sms(const Limits& limits) { return std::max(limits.sms - (limits.blocks > limits.sms), 1); }

}  // namespace

Plan<LowLatencyDispatchParams> LowLatencyMode::plan_dispatch(const Shape& shape, const Signature& signature,
                                                             int tokens) const {
  using Params = LowLatencyDispatchParams;
  constexpr int kMinRouterWarps = 8;
  Params params{exchange(shape, signature, tokens)};
  params.send_chunking = Chunking::of(params.region.row_bytes, Params::kMaxSendWorkers * kWarpSize);
  params.receive_chunking = Chunking::of(params.region.row_bytes, kVectorsPerLane * kWarpSize);

  // Each kernel needs at least two blocks, because it has two kinds. The send has blocks that write the routing and
  // blocks that send tokens. The receive has blocks that copy rows, and a last block that writes the counts.
  const int blocks = std::max(limits_.blocks, 2), sms = std::max(receive_sms(limits_), 2);
  params.routers = std::min(shape.ranks, blocks / 2);
  const int senders =
      std::min<int>(kAcrossNodes ? tokens : tokens * params.send_chunking.chunks_per_row, blocks - params.routers);
  const Grid send =
      grid_of(params.routers + senders, std::max(params.send_chunking.per_chunk / kWarpSize, kMinRouterWarps),
              Params::router_shared_bytes(shape.experts.per_rank));

  Grid receive = grid_for_items(size_t(shape.capacity) * shape.ranks * params.receive_chunking.chunks_per_row, sms - 1,
                                Params::kMaxReceiveWorkers);
  ++receive.blocks.x;

  const LowLatencyKernels& kernels = kLowLatencyKernels;
  const auto& sender =
      shape.cast == Cast::kNone ? kernels.dispatch_send : kernels.dispatch_send_fp8[int(shape.element)];
  return {window_->device(), {sender, send}, {kernels.dispatch_receive, receive}, params};
}

Plan<LowLatencyCombineParams> LowLatencyMode::plan_combine(const Shape& shape, const Signature& signature,
                                                           int tokens) const {
  using Params = LowLatencyCombineParams;
  Params params{exchange(shape, signature, tokens)};
  const int row_bytes = params.region.row_bytes;
  params.send_chunking = Chunking::of(row_bytes, kAcrossNodes ? row_bytes / kVectorBytes : kVectorsPerLane * kWarpSize);
  params.receive_chunking = Chunking::of(row_bytes, kWarpSize);
  params.most_pairs = ReturnList::most_pairs(shape);

  // Only the device knows how many rows go back. This is the average when every rank sends `capacity` tokens.
  const size_t rows = size_t(shape.capacity) * shape.experts.topk;
  Grid send = grid_for_items(rows * params.send_chunking.chunks_per_row, limits_.sms, Params::kMaxSendWorkers);
  // The staging area has at least 32 rows for each token. Packs get all but a quarter of them, and each worker warp
  // needs a row of its own from the rest. If the area holds the worst case, that is of no concern.
  if (kAcrossNodes) {
    const size_t workers = send.threads / kWarpSize - 1, staged = params.region.staged_rows();
    params.packed_rows = params.most_pairs;
    if (staged < params.most_pairs) {
      const size_t spare = std::max(staged / 4, workers);
      send.blocks.x = std::min<size_t>(send.blocks.x, spare / workers);
      params.staged_rows_per_warp = spare / (send.blocks.x * workers);
      params.packed_rows = staged - size_t{params.staged_rows_per_warp} * send.blocks.x * workers;
    }
  }
  const Grid receive = grid_for_items(size_t(tokens) * params.receive_chunking.chunks_per_row, receive_sms(limits_),
                                      Params::kMaxReceiveWorkers);

  const LowLatencyKernels& kernels = kLowLatencyKernels;
  return {
      window_->device(), {kernels.combine_send, send}, {kernels.combine_receive[int(shape.element)], receive}, params};
}

void LowLatencyMode::clean(cudaStream_t stream, const Signature& signature) const {
  const DeviceGuard guard(window_->device());
  kLowLatencyKernels.clean.launch({1, kWarpSize}, stream, {context(signature), state()});
}

void LowLatencyMode::update_mask(cudaStream_t stream, const GroupSet& mask, const GroupSet& unmask,
                                 int32_t* status) const {
  const DeviceGuard guard(window_->device());
  kLowLatencyKernels.mask.launch({1, kWarpSize}, stream, {context({}), state(), mask, unmask, status});
}

bool LowLatencyMode::has_failed(cudaStream_t stream) const {
  const DeviceGuard guard(window_->device());
  uint32_t failed;
  check(cudaMemcpyAsync(&failed, &state()->health.failed, sizeof(failed), cudaMemcpyDefault, stream),
        "read the low-latency state");
  check(cudaStreamSynchronize(stream), "read the low-latency state");
  return failed;
}

LowLatencyState* LowLatencyMode::state() const {
  if (window_->layout().region_bytes < LowLatencyState::kBytes)
    throw std::length_error("the region has no room for the low-latency state");
  return reinterpret_cast<LowLatencyState*>(window_->region());
}

Context LowLatencyMode::context(const Signature& signature) const {
  Context context = window_->context(signature);
  context.health = &state()->health;
  context.failure = &context.status->low_latency;
  context.shrink = shrink_;
  if (!window_->is_in_host_memory()) context.opening_nap_ns = 0;  // Only one warp of each block polls.
  context.trace = window_->low_latency_trace();
  context.group.topology.isolated = isolated_;
  return context;
}

Exchange LowLatencyMode::exchange(const Shape& shape, const Signature& signature, int tokens) const {
  const Context call_context = context(signature);  // Throws if the region is too small even for the state.
  const Region region(window_->region(), window_->layout().region_bytes, window_->staging(), shape);
  if (tokens > shape.capacity || !region.holds(shape)) throw std::length_error("the batch does not fit the region");
  Exchange exchange{
      call_context, region, shape, Divisor(shape.ranks), Divisor(shape.experts.per_rank), Divisor(shape.experts.topk)};
  exchange.peer_atomics = peer_atomics_;
  exchange.tokens = tokens;
  return exchange;
}

}  // namespace deep_ep
