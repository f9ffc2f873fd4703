// Combine: push into a small ring, sum from L2.
//
//   x --sender on each expert rank--> the owner's ring --gatherer--> shared memory --summers--> combined_x
//
// A sender pushes a row into its part of the token's slot on the token's owner, and sets `filled` there. Once all parts
// are in, a gatherer feeds them to its team's summers in rank order. As soon as the last has landed, `vacated` invites
// the senders of the slot's next token.
//
// Across nodes the ring is that of the token's gateway, and a team's sum goes on to the owner (finish.cuh).
#pragma once

#include "device/claim.cuh"
#include "device/pipeline.cuh"
#include "device/sum.cuh"
#include "kernels/normal/finish.cuh"
#include "kernels/normal/herald.cuh"
#include "kernels/normal/placement.cuh"

namespace deep_ep {

namespace detail {

template <class Placement>
__device__ void send_rows(const CombineParams& p, const Call& call, Noticeboard& board, unsigned arrivals) {
  const Peers& peers = p.context.group.peers;
  Control& control = peers.control();
  const Divisor& pieces = p.packet.pieces;
  Stage stage(p.stages, warp());
  Outbox outbox(board);

  for_each_claim(&control.progress.producer_claims, arrivals * pieces, [&](unsigned index) {
    const Arrival arrival = p.route.arrivals[index / pieces];
    const unsigned piece = index % pieces, unit = arrival.entry * pieces + piece, slot = p.ring.slot_of(unit);
    const RankSet owner = RankSet::only(arrival.seat);

    typename Placement::Rows rows(p, arrival.row, Compact::Rows::part_of(peers.rank, arrival.seat));
    if (rows.any()) stage.load_row(p.packet, p.in, arrival.row, rows.row(), piece);
    outbox.flush();
    const bool ok = unit < p.ring.slots || wait(p.context, control.vacated[slot], owner, call.stamp(unit));
    if (rows.any()) stage.await_load();
    if (!ok) return false;

    if constexpr (Placement::kExpanded) {
      if (lane() == 0) *peers.at(arrival.seat, &control.parts[slot][peers.rank]) = rows.parts();
    }
    while (rows.any()) {
      stage.store_packet(p.packet, peers.at(arrival.seat, p.ring.part(slot, rows.part())), piece);
      if (!rows.advance()) break;
      stage.load_row(p.packet, p.in, arrival.row, rows.row(), piece);
      stage.await_load();
    }
    outbox.add(unit, owner);
    return true;
  });
}

// Feeds the summers one unit of our ring.
template <class Placement>
[[nodiscard]] __device__ bool gather_rows(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline,
                                          unsigned unit, unsigned units, Sum& sum) {
  const Peers& peers = p.context.group.peers;
  const Packet& packet = p.packet;
  const unsigned slot = p.ring.slot_of(unit), entry = unit / packet.pieces, piece = unit % packet.pieces;
  const unsigned next_unit = unit + p.ring.slots;
  const Departure departure = p.route.departures()[entry];
  const RankSet members = departure.ranks;
  const RankSet next_members = next_unit < units ? p.route.departures()[next_unit / packet.pieces].ranks : RankSet{};
  const int offset = packet.offset_in_row(piece), row_bytes = packet.bytes_of_row(piece);
  if constexpr (kAcrossNodes) {
    const Origin origin = p.route.origins()[entry];
    sum = {uint8_t(origin.link), origin.token * packet.pieces + piece};
  }

  // Our own word says that the slot's previous unit is done. That keeps them in order even if this one has no sender.
  const RankSet awaited = unit < p.ring.slots ? members.without(peers.rank) : members.with(peers.rank);
  const Invitation invitation(p, sum);
  typename Placement::Rows own_rows(p, departure.own_row, 0);
  if (!wait(p.context, peers.control().filled[slot], awaited, call.stamp(unit)) || !invitation.await(p, call))
    return false;

#pragma unroll 1
  for (int i = 0; !kAcrossNodes && i < p.biases; ++i) {
    pipeline.push({unit, {}, Term::kRow, false}, [&](byte* to, Barrier& landed) {
      copy_in(to, p.bias[i].row(entry) + offset, row_bytes, Cache::stream(), landed);
    });
  }

  // Lane r has the parts that rank r has filled. Compact rows need no such list: a rank has one.
  RankSet parts{}, left = members;
  if constexpr (Placement::kExpanded) {
    if (members.has(lane())) parts = lane() == peers.rank ? own_rows.parts() : peers.control().parts[slot][lane()];
    left = {lanes_where(parts.any())};
  }

  if (!left.any()) pipeline.push({unit, next_members, Term::kNothing, true, sum.link, sum.unit});
  while (left.any()) {
    const int sender = pop(left);
    const bool own = sender == peers.rank;
    RankSet rest = Placement::kExpanded ? from_lane(sender, parts) : RankSet{};
    Term::Kind kind = Term::kRowAndWeights;  // A rank's weights count once, however many rows it has.
    do {
      const int part = Placement::kExpanded ? pop(rest) : Compact::Rows::part_of(sender, peers.rank);
      const byte* from = own ? p.in.rows.row(own_rows.row()) + offset : p.ring.part(slot, part);
      pipeline.push({unit, next_members, kind, !left.any() && !rest.any(), sum.link, sum.unit}, [&](byte* to,
                                                                                                    Barrier& landed) {
        if (own && packet.has_trailer(piece))
          copy_words_in(to + packet.weights_at, p.in.weights, departure.own_row, landed);
        copy_in(to, from, own ? row_bytes : packet.bytes_on_wire(piece), own ? Cache::stream() : Cache::keep(), landed);
      });
      if (own) own_rows.advance();
      kind = Term::kRow;
    } while (rest.any());
  }
  return true;
}

template <class Placement>
__device__ void gather_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned units) {
  const Group& group = p.context.group;
  const unsigned own_units = p.route.tokens * p.packet.pieces, lag = kAcrossNodes ? min(total_lag(p), own_units) : 0;

  // The last few totals have no later unit to follow, and so are claimed on their own.
  for_each_claim(&group.control().progress.consumer_claims, units + lag, [&](unsigned unit) {
    Sum sum{};
    if (kAcrossNodes && unit >= units) {
      sum = {group.directory.own_link, own_units + (unit - units)};
    } else if (!gather_rows<Placement>(p, call, pipeline, unit, units, sum)) {
      return false;
    }
    const bool is_due = kAcrossNodes && sum.link == group.directory.own_link && sum.unit >= lag;
    return !is_due || gather_total(p, call, pipeline, sum.unit - lag);
  });
  pipeline.push({0, {}, Term::kStop, true});
}

// Invites the senders of the unit that takes over the slot of `done`, and our own gatherer of it.
__device__ inline void pass_slot_on(const CombineParams& p, const Call& call, const Term& done, unsigned units) {
  const Peers& peers = p.context.group.peers;
  const unsigned slot = p.ring.slot_of(done.unit), next = done.unit + p.ring.slots;
  if (next >= units) return;
  signal(peers, peers.control().vacated[slot], done.next_members.without(peers.rank), call.stamp(next));
  signal(peers, peers.control().filled[slot], RankSet::only(peers.rank), call.stamp(next));
}

// Summer number `summer` of a team owns one stretch of every piece. The first also adds up the weights.
template <class T>
__device__ void sum_terms(const CombineParams& p, const Call& call, Pipeline<Term>& pipeline, unsigned units,
                          int summer, Handover handover) {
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
      if (term.kind == Term::kStop) return handover.close();
      if (term.last && term.is_from_ring() && summer == p.crew.summers - 1) pass_slot_on(p, call, term, units);
      // Past the end of a piece this adds up other bytes, to save a branch. Those sums are never stored.
      if (term.kind != Term::kNothing) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int at = min(start + i * kStep, packet.piece_bytes - kVectorBytes);
          sums[i].add(*reinterpret_cast<const uint4*>(pipeline.data() + at));
        }
      }
      if (term.kind == Term::kRowAndWeights && has_weight)
        weight += reinterpret_cast<const float*>(pipeline.data() + packet.weights_at)[lane()];
      pipeline.pop();
    } while (!term.last);

    const unsigned entry = term.unit / packet.pieces, piece = term.unit % packet.pieces;
    byte* out = term.is_final() ? p.out.rows.row(entry) + packet.offset_in_row(piece)
                                : p.links.out(term.link, p.links.slot_of(term.link_unit));
    const Cache cache = term.is_final() ? Cache::stream() : Cache::keep();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = start + i * kStep;
      if (at < packet.bytes_of_row(piece)) store_vector(out + at, sums[i].rounded(), cache);
    }
    if (has_weight && piece == 0) {
      (term.is_final() ? p.out.weights.row<float>(entry) : reinterpret_cast<float*>(out + packet.weights_at))[lane()] =
          weight;
    }
    handover.give(term.sum());
  }
}

}  // namespace detail

template <bool kTraced, class T, class Placement>
__global__ void __launch_bounds__(Crew::kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineParams p) {
  const Crew& crew = p.crew;
  __shared__ Noticeboard board;
  board.clear();
  const RouteSummary summary = *p.route.summary;
  const unsigned units = p.route.entries(summary) * p.packet.pieces;
  const int in_teams = warp() - crew.senders - 1;  // Negative for the senders and the herald.
  const int team = in_teams / crew.team_size(), member = in_teams % crew.team_size();
  const bool is_gatherer = in_teams >= 0 && member == 0;
  Pipeline<Term> pipeline(p.stages, crew.senders + team * crew.depth, crew.depth);
  Handover handover(p.stages, team, member == 1);
  if (is_gatherer) pipeline.init(crew.summers), handover.init(crew.summers);

  const Call call = open_call(p.context, {kTraced, p.route.tokens, summary.id, int(p.ring.slots)});
  if (call.ok) {
    if (kTraced) record_transfer(p, Placement::kExpanded ? Way::kBackExpanded : Way::kBack);
    if (warp() < crew.senders) {
      detail::send_rows<Placement>(p, call, board, summary.arrivals);
    } else if (warp() == crew.senders) {
      board.announce(p, call, crew.senders);
    } else if (is_gatherer) {
      detail::gather_terms<Placement>(p, call, pipeline, units);
    } else if (kAcrossNodes && member > crew.summers) {
      carry_sums(p, call, handover);
    } else {
      detail::sum_terms<T>(p, call, pipeline, units, member - 1, handover);
    }
  }
  if (close_transfer(p, call, kTraced)) poison(p.out, p.route.tokens);
}

}  // namespace deep_ep
