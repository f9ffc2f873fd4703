// Low-latency combine. The send pushes each expert's row to the slot of its (token, top-k column) on the token's home
// rank. The receive weights and adds a token's slots in column order.
#pragma once

#include "device/copy.cuh"
#include "device/sum.cuh"
#include "kernels/low_latency/receive.cuh"
#include "kernels/low_latency/send.cuh"
#include "kernels/low_latency/work.cuh"

namespace deep_ep {

namespace detail {

// A warp's way of sending whole rows across nodes. It has every so-manyth row of the staging area to itself.
class RowSender {
 public:
  __device__ void send(const LowLatencyCombineParams& p, const LowLatencyCall& call, int home, byte* slot,
                       const byte* row) {
    const Group& group = p.context.group;
    if (group.is_mapped(home)) return copy_vectors(group.at(home, slot), row, p.region.row_bytes);
    if (lap_ == p.staged_laps) {
      network::quiet();  // Our earlier puts have read the rows that we are about to overwrite.
      lap_ = 0;
    }
    byte* staged = p.region.staged_row(call.phase, lap_++ * gridDim.x * workers() + first_warp_item(gridDim.x));
    copy_vectors(staged, row, p.region.row_bytes);
    put_counted(p, call.number, home, slot, staged, p.region.row_bytes);
  }

 private:
  unsigned lap_ = 0;
};

}  // namespace detail

// A warp takes one piece of one entry of the return list at a time. Across nodes a row is one piece.
template <bool kTraced>
__global__ void __launch_bounds__((LowLatencyCombineParams::kMaxSendWorkers + 1) * kWarpSize, 1)
    combine_send_kernel(const __grid_constant__ LowLatencyCombineParams p) {
  __shared__ ControlChannel channel;
  if (!is_worker()) return control_send<kTraced>(p, channel, p.returns);
  const Chunking& chunking = p.send_chunking;
  // Entries are read before the count is known, so possibly past it.
  const auto entry_of = [&](unsigned item) {
    return p.returns->entries()[min(item / chunking.chunks_per_row, p.most_entries - 1)];
  };
  unsigned item = first_warp_item(gridDim.x);
  ReturnList::Entry next = entry_of(item);
  const unsigned count = p.returns->count;

  const LowLatencyCall call = channel.await_call();
  detail::RowSender sender;
#pragma unroll 1
  while (item < count * chunking.chunks_per_row) {
    const unsigned chunk_in_row = item % chunking.chunks_per_row;
    RowChunk chunk(chunking, chunk_in_row);
    const ReturnList::Entry entry = next;
    next = entry_of(item += gridDim.x * workers());
    if (!call.ranks.has(entry.home)) continue;
    const byte* row = p.x + size_t{entry.row} * p.region.row_bytes;
    byte* slot = p.region.returned_row(call.phase, entry.slot);
    if constexpr (kAcrossNodes) {
      sender.send(p, call, entry.home, slot, row);
    } else {
      chunk.load(row);
      chunk.store(p.context.group.at(entry.home, slot));
    }
    if (kTraced && chunk_in_row == 0 && lane() == 0) record_row(*call.record, entry.home);
  }
  ControlChannel::leave();
}

namespace detail {

// One token's routing: lane k has column k.
struct Columns {
  static constexpr unsigned kNobody = ~0u;

  unsigned owner = kNobody;
  float weight = 0;

  __device__ Columns(const LowLatencyCombineParams& p, unsigned token) {
    if (token >= p.tokens) return;
    if (lane() < p.topk) weight = p.weights[token * p.topk + lane()];
    const int64_t id = column_id(p, token);
    check_expert(p, id, token);
    if (is_expert(p, id)) owner = unsigned(id) / p.local_experts;
  }

  __device__ unsigned named() const { return lanes_where(owner != kNobody); }
  __device__ unsigned served_by(const GroupSet& ranks) const {
    return lanes_where(owner != kNobody && ranks.has(owner));
  }
};

// This lane's vector of the weighted sum over `columns`. The others add zeros, which saves a branch for each.
template <class T>
__device__ uint4 weighted_sum(const Exchange& p, const byte* slot, unsigned columns, float weight, bool inside) {
  if (!(columns >> lane() & 1)) weight = 0;
  if (!inside) columns = 0;
  VectorSum<T> sum;
#pragma unroll 1
  for (int first = 0; first < p.topk; first += kVectorsPerLane) {
    uint4 vectors[kVectorsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i, slot += p.region.row_bytes) {
      if (columns >> first >> i & 1) vectors[i] = load_vector(slot);
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) sum.add(vectors[i], from_lane(first + i, weight));
  }
  return sum.rounded();
}

}  // namespace detail

// A warp takes 32 vectors of one token at a time, a vector in each lane.
template <bool kTraced, class T>
__global__ void __launch_bounds__((LowLatencyCombineParams::kMaxReceiveWorkers + 1) * kWarpSize, 1)
    combine_receive_kernel(const __grid_constant__ LowLatencyCombineParams p) {
  __shared__ ControlChannel channel;
  if (!is_worker()) return control_receive<kTraced>(p, channel, p.returns);
  const Chunking& chunking = p.receive_chunking;
  LowLatencyCall call;
  unsigned item = first_warp_item(gridDim.x);
#pragma unroll 1
  for (bool admitted = false;; admitted = true) {  // Even a warp without work has to pass the door.
    const unsigned token = item / chunking.chunks_per_row, at = item % chunking.chunks_per_row * kWarpSize + lane();
    const detail::Columns columns(p, token);
    if (!admitted) call.phase = channel.await_phase();

    // The first sum assumes that all ranks take part. If the doorman finds otherwise, it is taken again.
    const unsigned served = admitted ? columns.served_by(call.ranks) : columns.named();
    const byte* slot = p.region.returned_row(call.phase, token * p.topk) + at * kVectorBytes;
    const uint4 sum = detail::weighted_sum<T>(p, slot, served, columns.weight, at < chunking.vectors);
    if (!admitted) {
      call = channel.await_call();
      if (columns.served_by(call.ranks) != served) continue;
    }

    if (token < p.tokens && at < chunking.vectors) {
      const uint4 poison{~0u, ~0u, ~0u, ~0u};
      reinterpret_cast<uint4*>(p.out)[size_t{token} * chunking.vectors + at] = call.ok ? sum : poison;
    }
    if ((item += gridDim.x * workers()) >= p.tokens * chunking.chunks_per_row) break;
  }
  if (kTraced) ControlChannel::leave();
}

}  // namespace deep_ep
