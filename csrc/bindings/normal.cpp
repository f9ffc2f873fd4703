// Binds normal mode: the arrays of routes, and the launches. Each launch reads its tensors, and then releases the GIL.
#include "host/normal.hpp"

#include "bindings/tensors.hpp"

namespace deep_ep {

using namespace pybind11::literals;

// A `Call` of deep_ep/_backends/normal.py. A plain tuple takes a fraction of the time of a bound object.
using CallFields = std::tuple<SignatureWords, int, py::tuple>;

// Calls `launches(call)` on the call's stream, without the GIL.
template <class Launches>
static void run(const NormalMode& mode, const CallFields& call_fields, Launches launches) {
  const Streams streams = as_streams(std::get<2>(call_fields));
  const CallArguments call{streams.launch, as_signature(std::get<0>(call_fields)), std::get<1>(call_fields)};
  const py::gil_scoped_release unlocked;
  streams.run(mode.device(), [&](cudaStream_t) { launches(call); });
}

template <class Launches>
static void run(const NormalMode& mode, const py::tuple& where, Launches launches) {
  const Streams streams = as_streams(where);
  const py::gil_scoped_release unlocked;
  streams.run(mode.device(), launches);
}

static void bind_route_arrays(py::module_& module) {
  local_class<RouteShape>(module, "RouteShape")
      .def(py::init<int, int, Experts, bool, bool, int, int, bool>(), "ranks"_a, "tokens"_a, "experts"_a,
           "has_groups"_a = false, "expanded"_a = false, "alignment"_a = 1, "capacity"_a = 0, "is_mapped"_a = false)
      .def("bytes", &RouteArrays::bytes);

  // Python makes tensors from these addresses.
  auto arrays = local_class<RouteArrays>(module, "RouteArrays").def("inbound_bytes", &RouteArrays::inbound_bytes);
  const auto bind_address = [&](const char* name, auto field) {
    arrays.def_property_readonly(name, [field](const RouteArrays& each) { return Address(field(each)); });
  };
  bind_address("rank_prefix", [](auto& each) { return each.route.rank_prefix; });
  bind_address("source_tokens", [](auto& each) { return each.route.source_tokens; });
  bind_address("local", [](auto& each) { return each.source_metadata.local; });
}

static void layout(const NormalMode& mode, const py::tuple& where, int tokens, Experts experts, py::handle ids,
                   py::handle per_rank, py::handle per_expert, py::handle membership, py::handle per_node) {
  const LayoutParams params{{},
                            tokens,
                            experts,
                            data_of(ids),
                            data_of<int32_t>(per_rank),
                            data_of<int32_t>(per_node),
                            data_of<int32_t>(per_expert),
                            data_of<bool>(membership)};
  run(mode, where, [&](cudaStream_t stream) { mode.layout(stream, params); });
}

// Gives a route that was made for compact rows the `choices` that an expanded dispatch needs.
static void assign_ordinals(const NormalMode& mode, const py::tuple& where, RouteArrays& arrays, py::handle ids,
                            py::handle choices) {
  const byte* ids_data = data_of(ids);
  arrays.choices = data_of<Choice>(choices);
  run(mode, where, [&](cudaStream_t stream) { mode.assign_ordinals(stream, arrays, ids_data, nullptr); });
}

static void weigh(const NormalMode& mode, const py::tuple& where, Element element, int count, py::handle rows,
                  py::handle factors, py::handle gradients, py::handle factor_gradients) {
  const WeighParams params{
      {}, count, matrix_of(rows), data_of<float>(factors), matrix_of(gradients), data_of<float>(factor_gradients)};
  run(mode, where, [&](cudaStream_t stream) { mode.weigh(stream, element, params); });
}

using RouteFields = std::tuple<RouteShape, py::tuple, py::tuple, py::object, int, int>;  // For read_route.

// Reads the tensors of a new route. `inputs` is a `RouteInputs` of deep_ep/_backends/normal.py. `outputs` is empty, or
// has the copy of the ids and the tensors of ExpertGroups that a handle holds.
static std::pair<RouteArrays, RouteInputs> read_route(const RouteShape& shape, const py::tuple& inputs,
                                                      const py::tuple& outputs, py::handle allocation, int rows,
                                                      int entries) {
  RouteArrays arrays(shape, data_of(allocation), rows, entries);
  RouteInputs addresses{data_of(inputs[0]), data_of<bool>(inputs[1]), data_of<int32_t>(inputs[2])};
  if (shape.has_groups) {
    ExpertGroups& groups = arrays.groups;
    addresses.copy_of_ids = data_of(outputs[0]), groups.total_counts = data_of<int32_t>(inputs[3]);
    groups.counts = data_of<int32_t>(outputs[1]), groups.prefix = data_of<int32_t>(outputs[2]);
    groups.source_prefix = data_of<int32_t>(outputs[3]);
  }
  return {arrays, addresses};
}

static RouteArrays route(const NormalMode& mode, const CallFields& call_fields, const RouteFields& fields,
                         uint64_t request_id) {
  auto read = std::apply(read_route, fields);
  run(mode, call_fields, [&](const CallArguments& call) { mode.route(call, read.first, read.second, request_id); });
  return read.first;
}

static void resume_route(const NormalMode& mode, const CallFields& call_fields, RouteArrays& arrays, py::handle inbound,
                         int rows, int entries, uint64_t request_id) {
  arrays.set_inbound(data_of(inbound), rows, entries);
  run(mode, call_fields, [&](const CallArguments& call) { mode.resume_route(call, arrays, request_id); });
}

// Waits for the route kernel, and returns (rows, entries, tokens of each local expert, the lowest rank with bad input
// or None, whether the route has room). It also sets the route's `output_rows` to the rows. Returns None if normal mode
// fails or `seconds` pass first.
static std::optional<std::tuple<int, int, std::vector<int>, std::optional<int>, bool>> await_counts(
    const NormalMode& mode, RouteArrays& arrays, uint64_t request_id, double seconds) {
  const ReceiveCounts* counts = mode.await_counts(request_id, std::chrono::duration<double>(seconds));
  if (!counts) return std::nullopt;
  arrays.route.output_rows = counts->rows;
  return std::tuple(counts->rows, counts->entries,
                    std::vector<int>(counts->per_expert, counts->per_expert + arrays.shape.experts.per_rank),
                    counts->bad_input_rank < kMaxRanks ? std::optional<int>(counts->bad_input_rank) : std::nullopt,
                    arrays.route.has_room(counts->rows, counts->entries));
}

// The route's source metadata with this `metadata` tensor. It is absent if that is None.
static SourceMetadata with_metadata(const RouteArrays& arrays, py::handle metadata) {
  if (metadata.is_none()) return {};
  SourceMetadata source_metadata = arrays.source_metadata;
  source_metadata.metadata = data_of<int32_t>(metadata);
  return source_metadata;
}

// The tensors of a dispatch, how many rows its outputs have, whether they are expanded and their padding is zeroed, and
// the source metadata to write.
using DispatchFields = std::tuple<py::tuple, py::tuple, int, bool, bool, py::object>;

// Reads a dispatch's tensors, and returns the function that launches it.
static auto read_dispatch(const NormalMode& mode, RouteArrays& arrays, const DispatchFields& fields) {
  const auto& [in, out, rows, is_expanded, zeroes, metadata] = fields;
  const Payload inputs = payload_of(in), outputs = outputs_of(out, inputs, is_expanded);
  const RowLayout row_layout{rows, is_expanded ? RowForm::kExpanded : RowForm::kCompact,
                             with_metadata(arrays, metadata)};
  return [&mode, &arrays, inputs, outputs, row_layout, zeroes_padding = zeroes](const CallArguments& call) {
    mode.dispatch(call, arrays, inputs, outputs, row_layout, zeroes_padding);
  };
}

static void dispatch(const NormalMode& mode, const CallFields& call_fields, RouteArrays& arrays,
                     const DispatchFields& fields) {
  run(mode, call_fields, read_dispatch(mode, arrays, fields));
}

// Both launches of a dispatch for whose counts the host does not wait.
static RouteArrays route_and_dispatch(const NormalMode& mode, const CallFields& call_fields,
                                      const RouteFields& route_fields, const DispatchFields& fields) {
  auto read = std::apply(read_route, route_fields);
  const auto launch_dispatch = read_dispatch(mode, read.first, fields);
  run(mode, call_fields,
      [&](const CallArguments& call) { mode.route(call, read.first, read.second, 0), launch_dispatch(call); });
  return read.first;
}

static void combine(const NormalMode& mode, const CallFields& call_fields, const RouteArrays& arrays,
                    const py::tuple& in, const py::tuple& out, const py::sequence& biases, Element element,
                    RowForm form, py::handle metadata, py::handle factors, int rows) {
  const Payload inputs = payload_of(in), outputs = outputs_of(out, inputs, false);
  std::vector<Matrix> bias_matrices;
  for (const py::handle bias : biases) bias_matrices.push_back(matrix_of(bias));
  const RowLayout row_layout{rows, form, with_metadata(arrays, metadata)};
  const float* factors_data = data_of<float>(factors);
  run(mode, call_fields, [&](const CallArguments& call) {
    mode.combine(call, arrays, inputs, outputs, row_layout, bias_matrices, factors_data, element);
  });
}

void bind_normal(py::module_& module) {
  py::enum_<RowForm>(module, "RowForm", py::module_local())
      .value("COMPACT", RowForm::kCompact)
      .value("EXPANDED", RowForm::kExpanded)
      .value("SUMMED", RowForm::kSummed);
  bind_route_arrays(module);
  local_class<NormalMode>(module, "NormalMode")
      .def(py::init<std::shared_ptr<Window>, Limits>(), "window"_a, "limits"_a)
      .def("layout", &layout)
      .def("assign_ordinals", &assign_ordinals)
      .def("weigh", &weigh)
      .def("route", &route)
      .def("resume_route", &resume_route)
      .def("await_counts", &await_counts, kReleaseGil)
      .def("dispatch", &dispatch)
      .def("route_and_dispatch", &route_and_dispatch)
      .def("combine", &combine);
}

}  // namespace deep_ep
