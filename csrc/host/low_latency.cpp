#include "host/low_latency.hpp"

#include <algorithm>

namespace deep_ep {

namespace {

Grid grid_of(int blocks, int workers, int shared_bytes = 0) {
  return {dim3(blocks), with_control_warp(workers), shared_bytes};
}

// Gives each work item its own warp if the SMs have room. A small number of items is spread over many SMs, because a
// single SM would be slow to move them.
Grid grid_for_items(size_t items, int sms, int most_workers) {
  constexpr int kMinWorkers = 8;
  const int workers = std::clamp<size_t>(ceil_div<size_t>(items, sms), kMinWorkers, most_workers);
  return grid_of(std::clamp<size_t>(ceil_div<size_t>(items, workers), 1, sms), workers);
}

// The most blocks of a kernel that waits for peers. If it had a block on every SM, another buffer's send on another
// stream might not start, and a peer that runs the two calls in the opposite order would wait for it for ever. Under
// MPS, where `blocks` equals `sms`, a rank has only a fraction of the SMs anyway.
int waiting_blocks(const Limits& limits) { return std::max(limits.sms - (limits.blocks > limits.sms), 1); }

int workers_of(const Grid& grid) { return grid.threads / kWarpSize - 1; }

// The grid of a kernel that does both halves of a call.
Grid covering(const Grid& send, const Grid& receive) {
  return {dim3(std::max(send.blocks.x, receive.blocks.x)), std::max(send.threads, receive.threads), send.shared_bytes};
}

// Divides a dispatch's send into at most `most` shares, and returns a grid with a block for each.
Grid divide_send(LowLatencyDispatchParams& p, int most) {
  constexpr int kMinRouterWarps = 8;
  p.routers = std::min(p.shape.ranks, most / 2);
  const int steps = kAcrossNodes ? p.tokens : p.tokens * p.send_chunking.chunks_per_row;
  p.shares = p.routers + std::min(steps, most - p.routers);
  return grid_of(p.shares, std::max(p.send_chunking.per_chunk / kWarpSize, kMinRouterWarps),
                 LowLatencyDispatchParams::router_shared_bytes(p.local_experts));
}

// The same for a combine, whose blocks are to have at least `least_workers` worker warps.
Grid divide_send(LowLatencyCombineParams& p, int most, int least_workers = 0) {
  // Only the device knows how many rows go back. This is the average when every rank sends `capacity` tokens.
  const size_t rows = size_t(p.shape.capacity) * p.topk;
  const Grid grid =
      grid_for_items(rows * p.send_chunking.chunks_per_row, most, LowLatencyCombineParams::kMaxSendWorkers);
  const size_t workers = std::max(workers_of(grid), least_workers), staged = p.region.staged_rows();
  p.shares = grid.blocks.x, p.packed_rows = p.most_pairs;
  // The staging area has at least 32 rows for each token. If it cannot hold all pairs, about a quarter of its rows are
  // kept for the pairs that travel one by one (Packs::RowSink), and each worker warp needs at least one of those.
  if (kAcrossNodes && staged < p.most_pairs) {
    const size_t unpacked_rows = std::max(staged / 4, workers);
    p.shares = std::min<size_t>(p.shares, unpacked_rows / workers);
    p.staged_rows_per_warp = unpacked_rows / (p.shares * workers);
    p.packed_rows = staged - size_t{p.staged_rows_per_warp} * p.shares * workers;
  }
  return grid_of(p.shares, workers);
}

}  // namespace

LowLatencyMode::LowLatencyMode(std::shared_ptr<Window> window, Limits limits, bool shrink, bool isolated,
                               bool peer_atomics)
    : window_(std::move(window)), limits_(limits), shrink_(shrink), isolated_(isolated), peer_atomics_(peer_atomics) {
  // Every block reads the same flags and counts. In host memory those reads cross PCIe one after another.
  if (window_->is_in_host_memory() && waiting_blocks(limits) > Window::kBlocksForHostMemory)
    limits_.sms = limits_.blocks = Window::kBlocksForHostMemory;
}

Plan<LowLatencyDispatchParams> LowLatencyMode::plan_dispatch(const Shape& shape, const Signature& signature,
                                                             int tokens) const {
  using Params = LowLatencyDispatchParams;
  Params params{exchange(shape, signature, tokens)};
  params.send_chunking = Chunking::of(params.region.row_bytes, Params::kMaxSendWorkers * kWarpSize);
  params.receive_chunking = Chunking::of(params.region.row_bytes, kVectorsPerLane * kWarpSize);

  // Each half needs at least two blocks, because it has two kinds of work. The send has shares that write the routing
  // and shares that send tokens. The receive has blocks that copy rows, and a last block that writes the counts.
  const int sms = std::max(waiting_blocks(limits_), 2);
  Grid receive = grid_for_items(size_t(shape.capacity) * shape.ranks * params.receive_chunking.chunks_per_row, sms - 1,
                                Params::kMaxReceiveWorkers);
  ++receive.blocks.x;
  Params of_waiting = params;
  const Grid send = divide_send(params, std::max(limits_.blocks, 2)), waiting_send = divide_send(of_waiting, sms);

  const auto& kernels =
      shape.cast == Cast::kNone ? kLowLatencyKernels.dispatch : kLowLatencyKernels.dispatch_fp8[int(shape.element)];
  return {window_->device(),
          {kernels.send, send, params},
          {kernels.receive, receive, params},
          {kernels.send, waiting_send, of_waiting},
          {kernels.both, covering(waiting_send, receive), of_waiting}};
}

Plan<LowLatencyCombineParams> LowLatencyMode::plan_combine(const Shape& shape, const Signature& signature,
                                                           int tokens) const {
  using Params = LowLatencyCombineParams;
  Params params{exchange(shape, signature, tokens)};
  const int row_bytes = params.region.row_bytes, sms = waiting_blocks(limits_);
  params.send_chunking = Chunking::of(row_bytes, kAcrossNodes ? row_bytes / kVectorBytes : kVectorsPerLane * kWarpSize);
  params.receive_chunking = Chunking::of(row_bytes, kWarpSize);
  params.most_pairs = ReturnList::most_pairs(shape);

  const Grid receive =
      grid_for_items(size_t(tokens) * params.receive_chunking.chunks_per_row, sms, Params::kMaxReceiveWorkers);
  Params of_both = params;
  const Grid send = divide_send(params, sms), both = covering(divide_send(of_both, sms, workers_of(receive)), receive);

  const auto& kernels = kLowLatencyKernels.combine[int(shape.element)];
  return {window_->device(),
          {kernels.send, send, params},
          {kernels.receive, receive, params},
          {kernels.send, send, params},
          {kernels.both, both, of_both}};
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
