// Binds low-latency mode: its sizes, its plans and their launches.
#include "host/low_latency.hpp"

#include "bindings/tensors.hpp"

namespace deep_ep {

using namespace pybind11::literals;

namespace {

// Fills pointers, in order, from the tuple of tensors that deep_ep/_backends/native/low_latency.py builds. Pointers
// beyond the end of the tuple become null.
class Addresses {
 public:
  explicit Addresses(const py::tuple& values) : values_(values) {}

  template <class... T>
  void fill(T*&... fields) {
    ((fields = next_ < values_.size() ? data_of<T>(PyTuple_GET_ITEM(values_.ptr(), next_++)) : nullptr), ...);
  }

 private:
  const py::tuple& values_;
  size_t next_ = 0;
};

GroupSet as_set(const std::vector<int>& ranks) {
  GroupSet set{};
  for (int rank : ranks) set.add(rank);
  return set;
}

void fill(LowLatencyDispatchParams& p, Addresses addresses) {
  addresses.fill(p.x, p.ids, p.total_counts, p.wait_cycles, p.returns, p.out, p.counts, p.source_tokens, p.ranges,
                 p.scales);
}

void fill(LowLatencyCombineParams& p, Addresses addresses) {
  addresses.fill(p.x, p.ids, p.weights, p.returns, p.out, p.wait_cycles);
}

// Launches a call's send, its receive, or both. To keep the host's time short, that takes a single call from Python and
// creates no Python object.
template <class Params>
void launch(const Plan<Params>& plan, const py::tuple& tensors, uint64_t request_id, const py::tuple& where, bool send,
            bool receive, bool send_may_wait) {
  const bool is_one_kernel = send && receive && !plan.both.params.context.trace;
  const auto& first = is_one_kernel ? plan.both : !send ? plan.receive : send_may_wait ? plan.waiting_send : plan.send;
  Params params = first.params;
  params.request_id = request_id % LowLatencyState::kRequests;
  fill(params, Addresses(tensors));

  const Streams streams = as_streams(where);
  const py::gil_scoped_release unlocked;
  streams.run(plan.device, [&](cudaStream_t stream) {
    first.kernel.launch(first.grid, stream, params);
    if (send && receive && !is_one_kernel) plan.receive.kernel.launch(plan.receive.grid, stream, params);
  });
}

template <class Params>
void bind_plan(py::module_& module, const char* name) {
  local_class<Plan<Params>>(module, name)
      .def_property_readonly("return_list_bytes",
                             [](const Plan<Params>& plan) { return ReturnList::bytes(plan.both.params.shape); })
      .def("launch", &launch<Params>);
}

}  // namespace

void bind_low_latency(py::module_& module) {
  py::enum_<Cast>(module, "Cast", py::module_local())
      .value("NONE", Cast::kNone)
      .value("FP8", Cast::kFp8)
      .value("FP8_POWER_OF_TWO", Cast::kFp8PowerOfTwo)
      .value("FP8_UE8M0", Cast::kFp8Ue8m0);

  local_class<Shape>(module, "Shape")
      .def(py::init<int, int, int, Experts, Element, Cast>(), "ranks"_a, "capacity"_a, "hidden"_a, "experts"_a,
           "element"_a, "cast"_a);
  module.def("region_bytes_needed", &Region::bytes_needed);
  module.def("region_holds", [](size_t rdma_bytes, const Shape& shape) {
    return Region(nullptr, Region::bytes(rdma_bytes, shape.ranks), nullptr, shape).holds(shape);
  });
  module.def("low_latency_put_bytes", [](const Shape& shape, int tokens) {
    const Region region(nullptr, LowLatencyState::kBytes, nullptr, shape);
    return py::dict("routing"_a = region.pack_bytes(tokens, 0), "message"_a = region.pack_bytes(tokens, 1, 0));
  });

  bind_plan<LowLatencyDispatchParams>(module, "DispatchPlan");
  bind_plan<LowLatencyCombineParams>(module, "CombinePlan");

  local_class<LowLatencyMode>(module, "LowLatencyMode")
      .def(py::init<std::shared_ptr<Window>, Limits, bool, bool, bool>(), "window"_a, "limits"_a, "shrink"_a,
           "isolated"_a, "peer_atomics"_a)
      .def("plan_dispatch", [](const LowLatencyMode& mode, const Shape& shape, const SignatureWords& signature,
                               int tokens) { return mode.plan_dispatch(shape, as_signature(signature), tokens); })
      .def("plan_combine", [](const LowLatencyMode& mode, const Shape& shape, const SignatureWords& signature,
                              int tokens) { return mode.plan_combine(shape, as_signature(signature), tokens); })
      .def(
          "clean",
          [](const LowLatencyMode& mode, Address stream, const SignatureWords& signature) {
            mode.clean(as_stream(stream), as_signature(signature));
          },
          kReleaseGil)
      .def(
          "break_off",
          [](const LowLatencyMode& mode, Address stream, const SignatureWords& signature, Cause cause) {
            mode.break_off(as_stream(stream), as_signature(signature), cause);
          },
          kReleaseGil)
      .def(
          "update_mask",
          [](const LowLatencyMode& mode, Address stream, const std::vector<int>& mask, const std::vector<int>& unmask,
             Address status) {
            mode.update_mask(as_stream(stream), as_set(mask), as_set(unmask), pointer<int32_t>(status));
          },
          kReleaseGil)
      .def(
          "has_failed", [](const LowLatencyMode& mode, Address stream) { return mode.has_failed(as_stream(stream)); },
          kReleaseGil);
}

}  // namespace deep_ep
