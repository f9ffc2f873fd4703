// Combine: push into a small ring, sum from L2.
//
//   x --sender on each expert rank--> the owner's ring --gatherer--> shared memory --summers--> combined_x
//
// A sender pushes a row into its part of the token's slot on the token's owner, and sets `filled` there. Once all parts
// are in, a gatherer feeds them to its team's summers in rank order. As soon as the last has landed, `vacated` invites
// the senders of the slot's next token.
#pragma once

#include "device/claim.cuh"
#include "device/pipeline.cuh"
#include "device/sum.cuh"
#include "kernels/normal/herald.cuh"

namespace deep_ep {

namespace detail {

// A slot has no part for its owner, whose rows are read where they are.
__device__ inline int part_index(int sender, int owner) { return sender - (sender > owner); }

__device__ inline void send_rows(const CombineParams& p, const Call& call, Noticeboard& board, unsigned arrivals) {
  const Peers& peers = p.context.peers;
  Control& control = peers.control();
  const Divisor& pieces = p.packet.pieces;
  Stage stage(p.stages, warp());
  Outbox outbox(board);

  for_each_claim(&control.progress.producer_claims, arrivals * pieces, [&](unsigned index) {
    const Arrival arrival = p.route.arrivals[index / pieces];
    const unsigned piece = index % pieces, unit = arrival.token * pieces + piece, slot = p.ring.slot_of(unit);
    const RankSet owner = RankSet::only(arrival.source);

    stage.load_row(p.packet, p.in, arrival.row, piece);
    outbox.flush();
    const bool ok = unit < p.ring.slots || wait(p.context, control.vacated[slot], owner, call.stamp(unit));
    stage.await_load();
    if (!ok) return false;

    byte* part = p.ring.part(slot, part_index(peers.rank, arrival.source));
    stage.store_packet(p.packet, peers.at(arrival.source, part), piece);
    outbox.add(unit, owner);
    return true;
  });
}

// What a gatherer says about a stage. A unit is any number of terms, the last of them marked.
struct Term {
  enum Kind : uint8_t { kBias, kRow, kNothing, kStop };

  unsigned unit;
  RankSet next_members;  // Of the slot's next unit.
  Kind kind;
  bool last;
};

__device__ inline void gather_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline) {
  const Peers& peers = p.context.peers;
  Control& control = peers.control();
  const Packet& packet = p.packet;
  const unsigned units = p.route.tokens * packet.pieces;

  for_each_claim(&control.progress.consumer_claims, units, [&](unsigned unit) {
    const unsigned slot = p.ring.slot_of(unit), token = unit / packet.pieces, piece = unit % packet.pieces;
    const unsigned next_unit = unit + p.ring.slots;
    const Departure departure = p.route.departures()[token];
    const RankSet members = departure.ranks;
    const RankSet next_members = next_unit < units ? p.route.departures()[next_unit / packet.pieces].ranks : RankSet{};
    const int offset = packet.offset_in_row(piece), row_bytes = packet.bytes_of_row(piece);

    // Our own word says that the slot's previous unit is done. That keeps them in order even if this one has no sender.
    const RankSet awaited = unit < p.ring.slots ? members.without(peers.rank) : members.with(peers.rank);
    if (!wait(p.context, control.filled[slot], awaited, call.stamp(unit))) return false;

#pragma unroll 1
    for (int i = 0; i < p.biases; ++i) {
      pipeline.push({unit, {}, Term::kBias, false}, [&](byte* to, Barrier& landed) {
        copy_in(to, p.bias[i].row(token) + offset, row_bytes, Cache::stream(), landed);
      });
    }
    if (!members.any()) pipeline.push({unit, next_members, Term::kNothing, true});
    for (RankSet left = members; left.any();) {
      const int sender = pop(left);
      pipeline.push({unit, next_members, Term::kRow, !left.any()}, [&](byte* to, Barrier& landed) {
        const bool own = sender == peers.rank;
        if (own && packet.has_trailer(piece))
          copy_words_in(to + packet.weights_at, p.in.weights, departure.own_row, landed);
        copy_in(to, own ? p.in.rows.row(departure.own_row) + offset : p.ring.part(slot, part_index(sender, peers.rank)),
                own ? row_bytes : packet.bytes_on_wire(piece), own ? Cache::stream() : Cache::keep(), landed);
      });
    }
    return true;
  });
  pipeline.push({0, {}, Term::kStop, true});
}

// Invites the senders of the unit that takes over the slot of `done`, and our own gatherer of it.
__device__ inline void pass_slot_on(const CombineParams& p, const Call& call, const Term& done) {
  const Peers& peers = p.context.peers;
  const unsigned slot = p.ring.slot_of(done.unit), next = done.unit + p.ring.slots;
  if (next >= p.route.tokens * p.packet.pieces) return;
  signal(peers, peers.control().vacated[slot], done.next_members.without(peers.rank), call.stamp(next));
  signal(peers, peers.control().filled[slot], RankSet::only(peers.rank), call.stamp(next));
}

// Summer number `summer` of a team owns one stretch of every piece. The first also adds up the weights.
template <class T>
__device__ void sum_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, int summer) {
  constexpr int kVectors = Crew::kVectorsPerSummer, kStep = kWarpSize * kVectorBytes;
  const Packet& packet = p.packet;
  const int start = summer * kVectors * kStep + lane() * kVectorBytes;
  const bool has_weight = summer == 0 && lane() < p.in.weights.words();

  while (true) {
    VectorSum<T> sums[kVectors];
    float weight = 0;
    Term term;
    do {
      term = pipeline.front();
      if (term.kind == Term::kStop) return;
      if (term.last && summer == p.crew.summers - 1) pass_slot_on(p, call, term);
      // Past the end of a piece this adds up other bytes, to save a branch. Those sums are never stored.
      if (term.kind != Term::kNothing) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int at = min(start + i * kStep, packet.piece_bytes - kVectorBytes);
          sums[i].add(*reinterpret_cast<const uint4*>(pipeline.data() + at));
        }
      }
      if (term.kind == Term::kRow && has_weight)
        weight += reinterpret_cast<const float*>(pipeline.data() + packet.weights_at)[lane()];
      pipeline.pop();
    } while (!term.last);

    const unsigned token = term.unit / packet.pieces, piece = term.unit % packet.pieces;
    byte* out = p.out.rows.row(token) + packet.offset_in_row(piece);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = start + i * kStep;
      if (at < packet.bytes_of_row(piece)) store_vector(out + at, sums[i].rounded(), Cache::stream());
    }
    if (has_weight && piece == 0) p.out.weights.row<float>(token)[lane()] = weight;
  }
}

}  // namespace detail

template <class T>
__global__ void __launch_bounds__(Crew::kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineParams p) {
  const Crew& crew = p.crew;
  __shared__ Noticeboard board;
  board.clear();
  const RouteSummary summary = *p.route.summary;
  const int in_teams = warp() - crew.senders - 1;  // Negative for the senders and the herald.
  const int team = in_teams / crew.team_size(), member = in_teams % crew.team_size();
  const bool is_gatherer = in_teams >= 0 && member == 0;
  Pipeline<detail::Term> pipeline(p.stages, crew.senders + team * crew.depth, crew.depth);
  if (is_gatherer) pipeline.init(crew.summers);

  const Call call = open_call(p.context, p.route.tokens, summary.id, p.ring.slots);
  if (call.ok) {
    if (warp() < crew.senders) {
      detail::send_rows(p, call, board, summary.arrivals);
    } else if (warp() == crew.senders) {
      board.announce(p, call, crew.senders);
    } else if (is_gatherer) {
      detail::gather_terms(p, call, pipeline);
    } else {
      detail::sum_terms<T>(p, call, pipeline, member - 1);
    }
  }
  if (close_call(p.context, call, call.most_tokens * p.packet.pieces)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
