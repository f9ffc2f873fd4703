// Binds normal mode: routes, row layouts, launch geometry and the launches.
#include "host/normal.hpp"

#include "bindings/bindings.hpp"

namespace deep_ep {

using namespace pybind11::literals;

// The GPU is idle from the arrival of a dispatch's counts until its launch. So arguments that change with each call are
// passed as plain tuples, which take a fraction of the time of a bound object.
using MatrixFields = std::tuple<Address, int64_t, int64_t, int>;
using PayloadFields = std::array<MatrixFields, 4>;
using RequestFields = std::tuple<Address, SignatureWords, int>;

static Matrix as_matrix(const MatrixFields& fields) {
  const auto& [data, row_stride, word_stride, row_bytes] = fields;
  return {pointer(data), row_stride, word_stride, row_bytes};
}

static Payload as_payload(const PayloadFields& fields) {
  const auto& [rows, indices, weights, scales] = fields;
  return {as_matrix(rows), as_matrix(indices), as_matrix(weights), as_matrix(scales)};
}

static Request as_request(const RequestFields& fields) {
  const auto& [stream, signature, num_sms] = fields;
  return {as_stream(stream), as_signature(signature), num_sms};
}

static void bind_route(py::module_& module) {
  local_class<Route>(module, "Route")
      .def(py::init([](int tokens, Address outbound, Address rank_prefix) {
             Route route{tokens};
             route.summary = pointer<RouteSummary>(outbound);
             route.rank_prefix = pointer<int32_t>(rank_prefix);
             return route;
           }),
           "tokens"_a, "outbound"_a, "rank_prefix"_a)
      .def(
          "set_inbound",
          [](Route& route, int rows, int entries, Address inbound, Address source_tokens) {
            route.output_rows = route.most_rows = rows;
            route.most_entries = entries;
            route.receive_entries = pointer<ReceiveEntry>(inbound);
            route.source_tokens = pointer<int32_t>(source_tokens);
          },
          "rows"_a, "entries"_a, "inbound"_a, "source_tokens"_a)
      .def_static("outbound_bytes", &Route::outbound_bytes, "tokens"_a)
      .def_static("inbound_bytes", &Route::inbound_bytes, "rows"_a, "entries"_a);
}

static void bind_row_layout(py::module_& module) {
  local_class<ExpertGroups>(module, "ExpertGroups")
      .def(py::init<>())
      .def(py::init([](int experts, int alignment, bool expanded, Address counts, Address prefix, Address source_prefix,
                       Address first_rows, Address total_counts) {
        constexpr auto at = pointer<int32_t>;
        return ExpertGroups{experts,    alignment,         expanded,       at(counts),
                            at(prefix), at(source_prefix), at(first_rows), at(total_counts)};
      }));

  local_class<SourceMetadata>(module, "SourceMetadata")
      .def(py::init<>())
      .def(py::init([](Address metadata, Address local, int topk, int capacity) {
        return SourceMetadata{pointer<int32_t>(metadata), pointer<bool>(local), topk, capacity};
      }));

  py::enum_<RowForm>(module, "RowForm", py::module_local())
      .value("COMPACT", RowForm::kCompact)
      .value("EXPANDED", RowForm::kExpanded)
      .value("SUMMED", RowForm::kSummed);

  local_class<RowLayout>(module, "RowLayout")
      .def(py::init([](int rows, RowForm form, bool zeroes_padding, const ExpertGroups& groups,
                       const SourceMetadata& source_metadata, Address factors) {
        return RowLayout{rows, form, zeroes_padding, groups, source_metadata, pointer<float>(factors)};
      }));
}

static void bind_geometry(py::module_& module) {
  local_class<Geometry>(module, "Geometry")
      .def_readonly("threads", &Geometry::threads)
      .def_readonly("shared_bytes", &Geometry::shared_bytes)
      .def_property_readonly("stages", [](const Geometry& g) { return g.stages.count; })
      .def_property_readonly("chunk_bytes", [](const Geometry& g) { return g.packet.chunk_bytes; })
      .def_property_readonly("chunks_per_row", [](const Geometry& g) { return unsigned{g.packet.chunks_per_row}; })
      .def_property_readonly("slots", [](const Geometry& g) { return unsigned{g.ring.slots}; })
      .def_property_readonly("slot_bytes", [](const Geometry& g) { return g.ring.parts * g.ring.part_stride; })
      .def_property_readonly("link_bytes", [](const Geometry& g) { return g.links.packets * g.links.stride; })
      .def_property_readonly("link_slots", [](const Geometry& g) { return unsigned{g.links.slots}; })
      .def_property_readonly("span", [](const Geometry& g) { return g.links.span(); })
      .def_property_readonly("packet_bytes", [](const Geometry& g) { return g.links.stride; })
      .def_property_readonly("roles", [](const Geometry& g) {
        return py::dict("producers"_a = g.roles.producers, "warp_groups"_a = g.roles.warp_groups,
                        "reducers"_a = g.roles.reducers, "depth"_a = g.roles.depth);
      });
  module.def(
      "dispatch_geometry",
      [](const PayloadFields& payload, RowForm form, int most_links, int blocks, size_t window_bytes,
         const Limits& limits) {
        return dispatch_geometry(as_payload(payload), form, {most_links, true}, blocks, window_bytes, limits);
      },
      "payload"_a, "form"_a, "most_links"_a, "blocks"_a, "window_bytes"_a, "limits"_a);
  module.def(
      "combine_geometry",
      [](const PayloadFields& payload, int parts, int most_links, size_t window_bytes, const Limits& limits) {
        return combine_geometry(as_payload(payload), parts, {most_links, true}, window_bytes, limits);
      },
      "payload"_a, "parts"_a, "most_links"_a, "window_bytes"_a, "limits"_a);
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

static void assign_ordinals(const NormalMode& mode, Address stream, int tokens, Experts experts, Address ids,
                            Address choices) {
  mode.assign_ordinals(as_stream(stream), {{}, tokens, experts, pointer(ids), pointer<Choice>(choices)});
}

static void weigh(const NormalMode& mode, Address stream, Element element, int count, const MatrixFields& rows,
                  Address factors, const MatrixFields& gradients, Address factor_gradients) {
  mode.weigh(
      as_stream(stream), element,
      {{}, count, as_matrix(rows), pointer<float>(factors), as_matrix(gradients), pointer<float>(factor_gradients)});
}

static void count(const NormalMode& mode, const RequestFields& request, const Route& route, Experts experts,
                  Address membership, Address per_expert, Address ids, uint64_t request_id,
                  const ExpertGroups& groups) {
  mode.count(
      as_request(request),
      {{}, route, experts, pointer<bool>(membership), pointer<int32_t>(per_expert), pointer(ids), request_id, groups});
}

// Waits for the count kernel, and returns (rows, entries, tokens of each local expert, the lowest rank with bad input
// or None, whether the route has room). It also sets the route's `output_rows` to the rows. Returns None if normal mode
// fails or `seconds` pass first.
static std::optional<std::tuple<int, int, std::vector<int>, std::optional<int>, bool>> await_counts(
    const NormalMode& mode, Route& route, uint64_t request_id, int local_experts, double seconds) {
  const ReceiveCounts* counts = mode.await_counts(request_id, std::chrono::duration<double>(seconds));
  if (!counts) return std::nullopt;
  route.output_rows = counts->rows;
  return std::tuple(counts->rows, counts->entries,
                    std::vector<int>(counts->per_expert, counts->per_expert + local_experts),
                    counts->bad_input_rank < kMaxRanks ? std::optional<int>(counts->bad_input_rank) : std::nullopt,
                    route.has_room(counts->rows, counts->entries));
}

static void place(const NormalMode& mode, const RequestFields& request, const Route& route, bool is_guess) {
  mode.place(as_request(request), route, is_guess);
}

// Here and in combine, no `row_layout` means compact rows, as many as the route's `output_rows`.
static void dispatch(const NormalMode& mode, const RequestFields& request, const Route& route, const PayloadFields& in,
                     const PayloadFields& out, Experts experts, const std::optional<RowLayout>& row_layout) {
  mode.dispatch(as_request(request), route, as_payload(in), as_payload(out), experts,
                row_layout.value_or(RowLayout{route.output_rows}));
}

static void combine(const NormalMode& mode, const RequestFields& request, const Route& route, const PayloadFields& in,
                    const PayloadFields& out, const std::vector<MatrixFields>& biases, Element element,
                    const std::optional<RowLayout>& row_layout) {
  std::vector<Matrix> terms;
  for (const MatrixFields& bias : biases) terms.push_back(as_matrix(bias));
  mode.combine(as_request(request), route, as_payload(in), as_payload(out), terms, element,
               row_layout.value_or(RowLayout{route.output_rows}));
}

void bind_normal(py::module_& module) {
  bind_route(module);
  bind_row_layout(module);
  bind_geometry(module);
  local_class<NormalMode>(module, "NormalMode")
      .def(py::init<std::shared_ptr<Window>, Limits>(), "window"_a, "limits"_a)
      .def("layout", &layout, kReleaseGil)
      .def("assign_ordinals", &assign_ordinals, kReleaseGil)
      .def("weigh", &weigh, kReleaseGil)
      .def("count", &count, kReleaseGil)
      .def("await_counts", &await_counts, kReleaseGil)
      .def("place", &place, kReleaseGil)
      .def("dispatch", &dispatch, kReleaseGil)
      .def("combine", &combine, kReleaseGil);
}

}  // namespace deep_ep
