// Where the arrays of a route lie. Each allocation costs microseconds of host time, so they share one:
//
//   | outbound: sized by this rank's tokens | inbound: sized by how many tokens may arrive |
//
// If more arrive than the host has guessed, the inbound arrays move to an allocation of their own. The tensors of an
// EPHandle are not in either, because callers change and keep those one by one.
#pragma once

#include "layout/expert_groups.hpp"
#include "layout/route.hpp"

namespace deep_ep {

// All that the arrays' sizes depend on, apart from the numbers of rows and entries.
struct RouteShape {
  int ranks;
  int tokens;
  Experts experts;
  // The rest is only for a route with ExpertGroups.
  bool has_groups;
  bool expanded;
  int alignment;
  int capacity;
  bool is_mapped;  // Whether the route is from a routing map. Any expert ids are then only checked.
};

class RouteArrays {
 public:
  static size_t bytes(const RouteShape& shape, int rows, int entries) {
    return RouteArrays(shape, nullptr, rows, entries).bytes_;
  }
  size_t inbound_bytes(int rows, int entries) const { return RouteArrays(*this).set_inbound(nullptr, rows, entries); }

  RouteArrays(const RouteShape& shape, byte* start, int rows, int entries) : shape(shape), route{shape.tokens} {
    Allocation allocation{start};
    route.summary = allocation.take<RouteSummary>(ceil_div(Route::outbound_bytes(shape.tokens), sizeof(RouteSummary)));
    route.rank_prefix = allocation.take<int32_t>(shape.ranks * shape.ranks);
    if (shape.has_groups) {
      const int local_experts = shape.experts.per_rank;
      groups = {local_experts, shape.alignment, shape.expanded};
      groups.first_rows = allocation.take<int32_t>(shape.ranks * local_experts);
      per_expert = allocation.take<int32_t>(shape.ranks * local_experts);
      if (shape.is_mapped) {
        ordinals = allocation.take<int32_t>(size_t(shape.tokens) * shape.ranks * local_experts);
        membership = allocation.take<bool>(size_t(shape.tokens) * shape.ranks);
      } else if (shape.expanded) {
        choices = allocation.take<Choice>(size_t(shape.tokens) * shape.experts.topk);
      }
    }
    bytes_ = allocation.used + set_inbound(allocation.at<byte>(allocation.used), rows, entries);
  }

  // Gives the route room for this many rows and entries. Returns the bytes that they take.
  size_t set_inbound(byte* inbound, int rows, int entries) {
    Allocation allocation{inbound};
    route.output_rows = route.most_rows = rows;
    route.most_entries = entries;
    route.receive_entries =
        allocation.take<ReceiveEntry>(ceil_div(Route::inbound_bytes(rows, entries), sizeof(ReceiveEntry)));
    route.source_tokens = allocation.take<int32_t>(rows);
    if (shape.is_mapped) {
      source_metadata = {nullptr, nullptr, shape.experts.per_rank};
    } else if (shape.has_groups) {
      const int topk = shape.experts.topk;
      source_metadata = {nullptr, allocation.take<bool>(size_t(rows) * topk), topk, shape.capacity};
    }
    return allocation.used;
  }

  RouteShape shape;
  Route route;
  ExpertGroups groups;
  SourceMetadata source_metadata;
  int32_t* per_expert = nullptr;  // See OrdinalParams.
  Choice* choices = nullptr;
  int32_t* ordinals = nullptr;  // This and `membership` are as in MapParams.
  bool* membership = nullptr;
  bool is_dispatched = false;  // Whether a dispatch has been launched along the route.

 private:
  // Hands out consecutive, aligned arrays. Even an empty one takes some room, so that its address is never null.
  struct Allocation {
    byte* start;
    size_t used = 0;

    template <class T>
    T* take(size_t count) {
      const size_t offset = used;
      used += round_up<size_t>(count * sizeof(T) + (count == 0), kVectorBytes);
      return at<T>(offset);
    }

    template <class T>
    T* at(size_t offset) const {
      return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(start) + offset);
    }
  };

  size_t bytes_;
};

}  // namespace deep_ep
