#include "host/normal.hpp"

#include "bindings/bindings.hpp"

namespace deep_ep {

using namespace pybind11::literals;

static void bind_arguments(py::module_& module) {
  local_class<Matrix>(module, "Matrix")
      .def(py::init<>())
      .def(py::init([](Address data, int64_t row_stride, int64_t word_stride, int row_bytes) {
             return Matrix{pointer(data), row_stride, word_stride, row_bytes};
           }),
           "data"_a, "row_stride"_a, "word_stride"_a, "row_bytes"_a);

  local_class<Payload>(module, "Payload")
      .def(py::init<Matrix, Matrix, Matrix, Matrix>(), "rows"_a, "indices"_a, "weights"_a, "scales"_a);

  local_class<Request>(module, "Request")
      .def(py::init([](Address stream, const SignatureWords& signature, int num_sms) {
             return Request{as_stream(stream), as_signature(signature), num_sms};
           }),
           "stream"_a, "signature"_a, "num_sms"_a);

  local_class<Route>(module, "Route")
      .def(py::init([](int tokens, Address outbound, Address rank_prefix) {
             return Route{tokens, 0, 0, pointer<RouteSummary>(outbound), nullptr, pointer<int32_t>(rank_prefix),
                          nullptr};
           }),
           "tokens"_a, "outbound"_a, "rank_prefix"_a)
      .def(
          "set_inbound",
          [](Route& route, int capacity, int entries, Address inbound, Address source_tokens) {
            route.most_entries = entries;
            route.capacity = capacity;
            route.arrivals = pointer<Arrival>(inbound);
            route.source_tokens = pointer<int32_t>(source_tokens);
          },
          "capacity"_a, "entries"_a, "inbound"_a, "source_tokens"_a)
      .def_static("outbound_bytes", &Route::outbound_bytes, "tokens"_a)
      .def_static("inbound_bytes", &Route::inbound_bytes, "capacity"_a, "entries"_a);
}

static void bind_arrangement(py::module_& module) {
  local_class<Groups>(module, "Groups")
      .def(py::init<>())
      .def(py::init([](int experts, int alignment, bool expanded, Address counts, Address prefix, Address source_prefix,
                       Address first_rows, Address total_counts) {
        constexpr auto at = pointer<int32_t>;
        return Groups{experts,    alignment,         expanded,       at(counts),
                      at(prefix), at(source_prefix), at(first_rows), at(total_counts)};
      }));

  local_class<Provenance>(module, "Provenance")
      .def(py::init<>())
      .def(py::init([](Address metadata, Address local, int topk, int capacity) {
        return Provenance{pointer<int32_t>(metadata), pointer<bool>(local), topk, capacity};
      }));

  local_class<Arrangement>(module, "Arrangement")
      .def(py::init<int>(), "rows"_a)
      .def(py::init<int, bool, bool, Groups, Provenance>(), "rows"_a, "expanded"_a, "zeroes_padding"_a, "groups"_a,
           "provenance"_a);
}

static void bind_geometry(py::module_& module) {
  local_class<Geometry>(module, "Geometry")
      .def_readonly("threads", &Geometry::threads)
      .def_readonly("shared_bytes", &Geometry::shared_bytes)
      .def_property_readonly("stages", [](const Geometry& g) { return g.stages.count; })
      .def_property_readonly("piece_bytes", [](const Geometry& g) { return g.packet.piece_bytes; })
      .def_property_readonly("pieces", [](const Geometry& g) { return unsigned{g.packet.pieces}; })
      .def_property_readonly("slots", [](const Geometry& g) { return unsigned{g.ring.slots}; })
      .def_property_readonly("slot_bytes", [](const Geometry& g) { return g.ring.parts * g.ring.part_stride; })
      .def_property_readonly("link_bytes", [](const Geometry& g) { return g.links.slots * g.links.stride; })
      .def_property_readonly("crew", [](const Geometry& g) {
        return py::dict("senders"_a = g.crew.senders, "teams"_a = g.crew.teams, "summers"_a = g.crew.summers,
                        "depth"_a = g.crew.depth);
      });
  module.def("dispatch_geometry", &dispatch_geometry, "payload"_a, "expanded"_a, "most_links"_a, "blocks"_a,
             "window_bytes"_a, "limits"_a);
  module.def("combine_geometry", &combine_geometry, "payload"_a, "parts"_a, "most_links"_a, "window_bytes"_a,
             "limits"_a);
}

static void layout(const NormalMode& mode, Address stream, int tokens, Experts experts, Address ids, Address per_rank,
                   Address per_expert, Address membership, Address per_node) {
  mode.layout(as_stream(stream), {{},
                                  tokens,
                                  experts,
                                  pointer(ids),
                                  pointer<int32_t>(per_rank),
                                  pointer<int32_t>(per_node),
                                  pointer<int32_t>(per_expert),
                                  pointer<bool>(membership)});
}

static void number(const NormalMode& mode, Address stream, int tokens, Experts experts, Address ids, Address choices) {
  mode.number(as_stream(stream), {{}, tokens, experts, pointer(ids), pointer<Choice>(choices)});
}

static void count(const NormalMode& mode, const Request& request, const Route& route, Experts experts,
                  Address membership, Address per_expert, Address ids, uint64_t ticket, const Groups& groups) {
  mode.count(
      request,
      {{}, route, experts, pointer<bool>(membership), pointer<int32_t>(per_expert), pointer(ids), ticket, groups});
}

// The number of rows, that of entries, and the tokens of each local expert; or None.
static std::optional<std::tuple<int, int, std::vector<int>>> await_counts(const NormalMode& mode, uint64_t ticket,
                                                                          int local_experts, double seconds) {
  const Counts* counts = mode.await_counts(ticket, std::chrono::duration<double>(seconds));
  if (!counts) return std::nullopt;
  return std::tuple(counts->rows, counts->entries,
                    std::vector<int>(counts->per_expert, counts->per_expert + local_experts));
}

void bind_normal(py::module_& module) {
  bind_arguments(module);
  bind_arrangement(module);
  bind_geometry(module);
  local_class<NormalMode>(module, "NormalMode")
      .def(py::init<std::shared_ptr<Window>, Limits>(), "window"_a, "limits"_a)
      .def("layout", &layout, kUnlocked)
      .def("number", &number, kUnlocked)
      .def("count", &count, kUnlocked)
      .def("await_counts", &await_counts, kUnlocked)
      .def("place", &NormalMode::place, kUnlocked)
      .def("dispatch", &NormalMode::dispatch, kUnlocked)
      .def("combine", &NormalMode::combine, kUnlocked);
}

}  // namespace deep_ep
