// Binds normal mode: the arrays of routes, and the launches. Each launch reads its tensors, and then releases the GIL.
#include "host/normal.hpp"

#include "bindings/tensors.hpp"

namespace deep_ep {

using namespace pybind11::literals;

// A plain tuple takes a fraction of the time of a bound object.
using RequestFields = std::tuple<Address, SignatureWords, int>;

static Request as_request(const RequestFields& fields) {
  const auto& [stream, signature, num_sms] = fields;
  return {as_stream(stream), as_signature(signature), num_sms};
}

static void bind_route_arrays(py::module_& module) {
  local_class<RouteShape>(module, "RouteShape")
      .def(py::init<int, int, Experts, bool, bool, int, int>(), "ranks"_a, "tokens"_a, "experts"_a,
           "has_groups"_a = false, "expanded"_a = false, "alignment"_a = 1, "capacity"_a = 0)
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

static void layout(const NormalMode& mode, Address stream, int tokens, Experts experts, py::handle ids,
                   py::handle per_rank, py::handle per_expert, py::handle membership, py::handle per_node) {
  const LayoutParams params{{},
                            tokens,
                            experts,
                            data_of(ids),
                            data_of<int32_t>(per_rank),
                            data_of<int32_t>(per_node),
                            data_of<int32_t>(per_expert),
                            data_of<bool>(membership)};
  const py::gil_scoped_release unlocked;
  mode.layout(as_stream(stream), params);
}

// Gives a route that was made for compact rows the `choices` that an expanded dispatch needs.
static void assign_ordinals(const NormalMode& mode, Address stream, RouteArrays& arrays, py::handle ids,
                            py::handle choices) {
  const byte* ids_data = data_of(ids);
  arrays.choices = data_of<Choice>(choices);
  const py::gil_scoped_release unlocked;
  mode.assign_ordinals(as_stream(stream), arrays, ids_data, nullptr);
}

static void weigh(const NormalMode& mode, Address stream, Element element, int count, py::handle rows,
                  py::handle factors, py::handle gradients, py::handle factor_gradients) {
  const WeighParams params{
      {}, count, matrix_of(rows), data_of<float>(factors), matrix_of(gradients), data_of<float>(factor_gradients)};
  const py::gil_scoped_release unlocked;
  mode.weigh(as_stream(stream), element, params);
}

// `inputs` are the tensors of RouteInputs. `groups` is empty, or has those of ExpertGroups that the caller provides.
static RouteArrays route(const NormalMode& mode, const RequestFields& request, const RouteShape& shape,
                         const py::tuple& inputs, const py::tuple& groups, py::handle allocation, int rows, int entries,
                         uint64_t request_id) {
  RouteArrays arrays(shape, data_of(allocation), rows, entries);
  int32_t** fields[] = {&arrays.groups.counts, &arrays.groups.prefix, &arrays.groups.source_prefix,
                        &arrays.groups.total_counts};
  for (size_t i = 0; i < std::min(groups.size(), std::size(fields)); ++i) *fields[i] = data_of<int32_t>(groups[i]);
  const RouteInputs addresses{data_of(inputs[0]), data_of<bool>(inputs[1]), data_of<int32_t>(inputs[2]),
                              data_of(inputs[3])};
  const py::gil_scoped_release unlocked;
  mode.route(as_request(request), arrays, addresses, request_id);
  return arrays;
}

static void resume_route(const NormalMode& mode, const RequestFields& request, RouteArrays& arrays, py::handle inbound,
                         int rows, int entries, uint64_t request_id) {
  arrays.set_inbound(data_of(inbound), rows, entries);
  const py::gil_scoped_release unlocked;
  mode.resume_route(as_request(request), arrays, request_id);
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

// `expanded_rows` and `zeroes_padding` are those of OutputOptions in deep_ep/_backends/base.py.
static void dispatch(const NormalMode& mode, const RequestFields& request, RouteArrays& arrays, const py::tuple& in,
                     const py::tuple& out, std::optional<int> expanded_rows, bool zeroes_padding, py::handle metadata) {
  const Payload inputs = payload_of(in), outputs = outputs_of(out, inputs, expanded_rows.has_value());
  const RowLayout row_layout{expanded_rows.value_or(arrays.route.output_rows),
                             expanded_rows ? RowForm::kExpanded : RowForm::kCompact, with_metadata(arrays, metadata)};
  const py::gil_scoped_release unlocked;
  mode.dispatch(as_request(request), arrays, inputs, outputs, row_layout, zeroes_padding);
}

static void combine(const NormalMode& mode, const RequestFields& request, const RouteArrays& arrays,
                    const py::tuple& in, const py::tuple& out, const py::sequence& biases, Element element, int rows,
                    RowForm form, py::handle metadata, py::handle factors) {
  const Payload inputs = payload_of(in), outputs = outputs_of(out, inputs, false);
  std::vector<Matrix> terms;
  for (const py::handle bias : biases) terms.push_back(matrix_of(bias));
  const RowLayout row_layout{rows, form, with_metadata(arrays, metadata)};
  const float* factors_data = data_of<float>(factors);
  const py::gil_scoped_release unlocked;
  mode.combine(as_request(request), arrays, inputs, outputs, row_layout, terms, factors_data, element);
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
      .def("combine", &combine);
}

}  // namespace deep_ep
