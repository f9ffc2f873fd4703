#include "host/normal.hpp"

#include <thread>
#include <utility>

namespace deep_ep {

static Grid grid(int blocks, const Geometry& geometry) {
  return {dim3(blocks), geometry.threads, geometry.shared_bytes};
}

void NormalMode::layout(cudaStream_t stream, LayoutParams params) const {
  const Group& group = window_->group();
  const int experts = group.size() * params.experts.per_rank;
  check(cudaMemsetAsync(params.per_rank, 0, sizeof(int32_t) * group.size(), stream), "clear the counts");
  if (kAcrossNodes) {
    check(cudaMemsetAsync(params.per_node, 0, sizeof(int32_t) * group.topology.nodes, stream), "clear the counts");
  }
  check(cudaMemsetAsync(params.per_expert, 0, sizeof(int32_t) * experts, stream), "clear the counts");
  if (params.tokens == 0) return;
  params.context = window_->context({});
  const dim3 blocks(ceil_div<int64_t>(params.tokens, LayoutParams::kThreads),
                    ceil_div(experts, LayoutParams::kExpertsPerBlock));
  kNormalKernels.layout.launch({blocks, LayoutParams::kThreads}, stream, params);
}

void NormalMode::assign_ordinals(cudaStream_t stream, const RouteArrays& arrays, const byte* ids,
                                 int32_t* per_expert) const {
  const RouteShape& shape = arrays.shape;
  const dim3 blocks(ceil_div(shape.ranks * shape.experts.per_rank, OrdinalParams::kExpertsPerBlock));
  kNormalKernels.ordinal.launch({blocks, kRoutingThreads}, stream,
                                {window_->context({}), shape.tokens, shape.experts, ids, arrays.choices, per_expert});
}

void NormalMode::weigh(cudaStream_t stream, Element element, WeighParams params) const {
  if (params.count == 0) return;
  params.context = window_->context({});
  const dim3 blocks(ceil_div(params.count, WeighParams::kThreads / kWarpSize));
  kNormalKernels.weigh[int(element)].launch({blocks, WeighParams::kThreads}, stream, params);
}

void NormalMode::route(const CallArguments& call, const RouteArrays& arrays, const RouteInputs& inputs,
                       uint64_t request_id) const {
  const RouteShape& shape = arrays.shape;
  RouteParams params{{window_->context(call.signature), shape.tokens, shape.experts, inputs.ids, arrays.choices,
                      shape.has_groups ? arrays.per_expert : inputs.per_expert},
                     arrays.route,
                     arrays.groups,
                     inputs.membership,
                     inputs.copy_of_ids};
  params.request_id = request_id;
  if (shape.is_mapped) {
    params.membership = arrays.membership;
    check(cudaMemsetAsync(arrays.membership, 0, size_t(shape.tokens) * shape.ranks, call.stream), "clear the layout");
    const dim3 blocks(ceil_div(shape.ranks * shape.experts.per_rank, kWarpSize));
    kNormalKernels.map.launch({blocks, kRoutingThreads}, call.stream,
                              {params.context, shape.tokens, Divisor(shape.experts.per_rank), inputs.membership,
                               arrays.ordinals, arrays.per_expert, arrays.membership});
  } else if (shape.has_groups) {
    params.numbers_choices = shape.ranks * shape.experts.per_rank <= RouteParams::kMostExpertsToNumber;
    if (!params.numbers_choices) assign_ordinals(call.stream, arrays, inputs.ids, arrays.per_expert);
  }
  kNormalKernels.route.launch({1, kRoutingThreads}, call.stream, params);
}

void NormalMode::resume_route(const CallArguments& call, const RouteArrays& arrays, uint64_t request_id) const {
  RouteParams params{{window_->context(call.signature)}, arrays.route};
  params.request_id = request_id;
  params.resumes = true;
  kNormalKernels.route.launch({1, kRoutingThreads}, call.stream, params);
}

const ReceiveCounts* NormalMode::await_counts(uint64_t request_id, std::chrono::duration<double> max_wait) const {
  // The GPU is idle from the moment the counts arrive until the next launch, so the host spins at first, and sleeps
  // between polls only once the wait has grown long.
  constexpr auto kSpinFor = std::chrono::milliseconds(20);
  constexpr auto kSleepFor = std::chrono::microseconds(20);
  const auto start = std::chrono::steady_clock::now();
  while (!window_->failure()) {
    if (const ReceiveCounts* counts = window_->counts(request_id)) return counts;
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > max_wait) break;
    if (waited > kSpinFor) std::this_thread::sleep_for(kSleepFor);
  }
  return nullptr;
}

void NormalMode::dispatch(const CallArguments& call, RouteArrays& arrays, Payload in, const Payload& out,
                          const RowLayout& row_layout, bool zeroes_padding) const {
  const bool is_expanded = row_layout.form != RowForm::kCompact, is_mapped = arrays.shape.is_mapped;
  // Any expert ids in `in` are those that the route was made from. An expanded dispatch sends the route's choices or
  // ordinals in their place.
  Experts experts = arrays.shape.experts;
  if (is_expanded) {
    const int row_bytes =
        is_mapped ? arrays.shape.ranks * experts.per_rank * kWordBytes : experts.topk * sizeof(Choice);
    void* data = is_mapped ? static_cast<void*>(arrays.ordinals) : arrays.choices;
    in.indices = {static_cast<byte*>(data), row_bytes, kWordBytes, row_bytes};
  }
  if (!in.indices.present()) experts.topk = 0;

  const Geometry geometry =
      dispatch_geometry(in, row_layout.form, link_shape_, blocks(call), window_->layout().ring_bytes, limits_);
  const DispatchParams params{transfer(call, arrays, in, out, geometry, row_layout), experts, row_layout.rows,
                              zeroes_padding, !std::exchange(arrays.is_dispatched, true)};
  const auto& kernel = is_mapped ? kNormalKernels.mapped_dispatch : kNormalKernels.dispatch[is_expanded];
  kernel.launch(grid(blocks(call), geometry), call.stream, params);
}

void NormalMode::combine(const CallArguments& call, const RouteArrays& arrays, const Payload& in, const Payload& out,
                         const RowLayout& row_layout, const std::vector<Matrix>& biases, const float* factors,
                         Element element) const {
  const Group& group = window_->group();
  const int parts = row_layout.form == RowForm::kExpanded ? row_layout.source_metadata.topk : group.largest_node() - 1;
  const Geometry geometry = combine_geometry(in, parts, link_shape_, window_->layout().ring_bytes, limits_);
  CombineParams params{transfer(call, arrays, in, out, geometry, row_layout), geometry.roles, row_layout.rows,
                       int(biases.size())};
  std::copy_n(biases.begin(), std::min(biases.size(), std::size(params.bias)), params.bias);
  params.factors = factors;
  const auto& kernel = kNormalKernels.combine[int(row_layout.form)].by_element[int(element)];
  // Copies over PCIe get slower when many are in flight. Only adding up a rank's own rows needs more blocks there.
  const bool is_limited_by_pcie = window_->is_in_host_memory() && row_layout.form != RowForm::kSummed;
  const int most_blocks = is_limited_by_pcie ? Window::kBlocksForHostMemory : limits_.sms;
  kernel.launch(grid(std::min(blocks(call), most_blocks), geometry), call.stream, params);
}

Transfer NormalMode::transfer(const CallArguments& call, const RouteArrays& arrays, const Payload& in,
                              const Payload& out, const Geometry& geometry, const RowLayout& row_layout) const {
  Transfer transfer{window_->context(call.signature),
                    arrays.route,
                    in,
                    out,
                    geometry.packet,
                    geometry.ring,
                    geometry.stages,
                    geometry.links,
                    arrays.groups,
                    row_layout.source_metadata};
  transfer.ring.base = window_->ring();
  transfer.links.base = window_->links();
  return transfer;
}

}  // namespace deep_ep
