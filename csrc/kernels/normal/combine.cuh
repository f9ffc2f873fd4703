// The normal-mode combine kernel. It sends the experts' output rows back along the route of the dispatch, and adds up
// the rows of each token on the rank that owns the token:
//
//   x --producer on each expert rank--> the owner's ring --loader--> shared memory --reducers--> combined_x
//
// A producer writes a chunk of a row into its part of a slot in the owner's ring, and the flag `filled` is then set on
// the owner. When all senders have filled their parts, a loader copies the parts to shared memory in rank order, and
// the reducers of its warp group add them up in fp32. As soon as the last part is in shared memory, the flag `vacated`
// tells the senders of the slot's next chunk that they may write. The ring is kept small, so that it stays in the L2
// cache. The owner's own rows skip the ring, and are loaded straight from x.
//
// With the Summed placement, each rank first adds up its own rows for the token (rank_sum.cuh).
//
// The main loops of all roles together barely fit in an SM's instruction cache. A few hundred more instructions in them
// can cost a fifth of the speed, so time any change here (docs/performance.md).
//
// Across nodes the ring is that of the token's gateway, which forwards its node's sum to the owner. The template
// parameter SumSink hides that difference (sum_sink.cuh).
#pragma once

#include "device/sum.cuh"
#include "kernels/normal/produce_rows.cuh"

namespace deep_ep {

namespace detail {

// Passes the slot of the chunk `done` on to the next chunk that uses it. It sets `vacated` on the senders of that
// chunk, and this rank's own word of `filled` for the loader that claims it. Called by one reducer warp. No fence is
// needed, because the slot's contents are already in shared memory.
__device__ inline void release_slot(const CombineParams& p, const Call& call, const Term& done, unsigned total_chunks) {
  const Peers& peers = p.context.group.peers;
  const unsigned slot = p.ring.slot_of(done.chunk_index), next = done.chunk_index + p.ring.slots;
  if (next >= total_chunks) return;
  Flags& flags = lane() == peers.rank ? peers.control().filled[slot] : peers.control().vacated[slot];
  signal(peers, flags, done.next_senders.with(peers.rank), call.sequence_number(next));
}

// The main loop of a reducer warp. Each reducer of a warp group adds up a fixed byte range of every term, and stores
// that range of the sum: to the output, or across nodes to a link if the sum covers only this node. Reducer 0 also adds
// up the top-k weights.
template <class T, class Placement, class SumSink>
__device__ void reduce_terms(const CombineParams& p, const Call& call, TermPipeline<Placement>& pipeline,
                             unsigned total_chunks, int reducer, typename SumSink::Queue sum_queue) {
  constexpr int kVectors = WarpRoles::kVectorsPerReducer, kStep = kWarpSize * kVectorBytes;
  const Packet& packet = p.packet;
  const int start = reducer * kVectors * kStep + lane() * kVectorBytes;
  const bool has_weight = reducer == 0 && lane() < p.in.weights.words();

  while (true) {
    VectorSum<T> sums[kVectors];
    float weight = 0;
    Term term;
    do {
      term = pipeline.front();
      if (term.kind == Term::kStop) return sum_queue.close();
      const bool is_of_rank_sum = Placement::kSummed && term.is_of_rank_sum();
      // When the last term has landed, all terms of the chunk have been read from the ring, so its slot can be reused.
      if (term.last && !is_of_rank_sum && SumSink::is_from_ring(term) && reducer == p.roles.reducers - 1)
        release_slot(p, call, term, total_chunks);
      if (term.kind != Term::kNothing) {
        const bool is_elsewhere = Placement::kSummed && term.kind >= Term::kInStage;
        const byte* row =
            is_elsewhere ? shared_memory() + p.stages.data_at(term.kind - Term::kInStage) : pipeline.data();
        const auto add_row = [&](auto... factor) {
#pragma unroll
          for (int i = 0; i < kVectors; ++i) {
            // To save a branch, lanes past the end of the chunk add up unrelated bytes. Their sums are never stored.
            const int at = min(start + i * kStep, packet.chunk_bytes - kVectorBytes);
            sums[i].add(*reinterpret_cast<const uint4*>(row + at), factor...);
          }
        };
        (is_of_rank_sum && p.factors) ? add_row(term.factor) : add_row();
      }
      if (term.kind >= Term::kRowAndWeights && has_weight)
        weight += reinterpret_cast<const float*>(pipeline.data() + packet.weights_at)[lane()];
      pipeline.pop();
    } while (!term.last);

    if (Placement::kSummed && term.is_of_rank_sum()) {
      store_rank_sum(p, term.place, start, sums);
      continue;
    }
    const unsigned entry = term.chunk_index / packet.chunks_per_row,
                   chunk_in_row = term.chunk_index % packet.chunks_per_row;
    byte* out = SumSink::is_final(term) ? p.out.rows.row(entry) + packet.offset_in_row(chunk_in_row)
                                        : p.links.out(term.link, term.place);
    const Cache cache = SumSink::is_final(term) ? Cache::stream() : Cache::keep();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = start + i * kStep;
      if (at < packet.bytes_of_row(chunk_in_row)) store_vector(out + at, sums[i].rounded(), cache);
    }
    if (has_weight && chunk_in_row == 0) {
      (SumSink::is_final(term) ? p.out.weights.row<float>(entry)
                               : reinterpret_cast<float*>(out + packet.weights_at))[lane()] = weight;
    }
    sum_queue.enqueue(term.sum());
  }
}

}  // namespace detail

// Gives each warp its role (see WarpRoles). T is the element type, and Placement is one of placement.cuh. If the call
// fails, the last block to finish poisons the outputs.
template <bool kTraced, class T, class Placement, class SumSink>
__global__ void __launch_bounds__(WarpRoles::kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineParams p) {
  const WarpRoles& roles = p.roles;
  __shared__ SignalQueue signals;
  signals.clear();
  const RouteSummary summary = *p.route.summary;
  const unsigned total_chunks = p.route.entries(summary) * p.packet.chunks_per_row;
  const int warp_offset = warp() - roles.producers - 1;  // From the first warp group; negative for the other roles.
  // With the Summed placement, producer i writes to the pipeline of warp group i mod warp_groups.
  const int warp_group =
      Placement::kSummed && warp_offset < 0 ? warp() % roles.warp_groups : warp_offset / roles.warps_per_group();
  const int writers = 1 + (roles.producers + roles.warp_groups - 1 - warp_group) / roles.warp_groups;
  const int warp_in_group = warp_offset % roles.warps_per_group();
  const bool is_loader = warp_offset >= 0 && warp_in_group == 0;
  // With the Summed placement, the last stage of each warp group is its spare stage.
  TermPipeline<Placement> pipeline(
      {p.stages, roles.producers + warp_group * roles.depth, roles.depth - Placement::kSummed});
  constexpr Term kStop{0, {}, Term::kStop, true};
  typename SumSink::Queue sum_queue(p.stages, warp_group, warp_in_group == 1);
  if (is_loader) pipeline.init(roles.reducers, writers), sum_queue.init(roles.reducers);
  if constexpr (Placement::kSummed) SummingStage::init(p);

  // The block-wide barrier in open_call also publishes the shared memory that was initialized above.
  const bool traced = kTraced && p.context.trace;
  const Call call = open_call(p.context, {traced, p.route.tokens, summary.id, int(p.ring.slots)});
  if (call.ok) {
    if (traced) record_transfer(p, Placement::kExpanded ? TransferKind::kCombineExpanded : TransferKind::kCombine);
    if (warp() < roles.producers) {
      const unsigned chunks = summary.receive_entries * p.packet.chunks_per_row;
      if constexpr (Placement::kSummed) {
        detail::produce_sums(p, call, signals, pipeline, chunks);
        pipeline.close(kStop);
      } else {
        detail::produce_rows<Placement>(p, call, signals, chunks);
      }
    } else if (warp() == roles.producers) {
      signals.run_signal_warp(p, call, roles.producers);
    } else if (is_loader) {
      SumSink::template load_terms<Placement>(p, call, pipeline, total_chunks, warp_group);
      pipeline.close(kStop);
    } else if (SumSink::is_network_warp(roles, warp_in_group)) {
      SumSink::run_network_warp(p, call, sum_queue);
    } else {
      if constexpr (Placement::kSummed) {
        const int reducer = (blockIdx.x * roles.warp_groups + warp_group) * roles.reducers + warp_in_group - 1;
        Summed::check_metadata(p, summary.rows, reducer, gridDim.x * roles.warp_groups * roles.reducers);
      }
      detail::reduce_terms<T, Placement, SumSink>(p, call, pipeline, total_chunks, warp_in_group - 1, sum_queue);
    }
  }
  if (close_transfer(p, call, traced)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
