// Binds the window, its layout, the device queries, and the failure and bad-input records.
#include "host/window.hpp"

#include "bindings/bindings.hpp"
#include "host/device.hpp"
#include "host/nodes.hpp"

namespace deep_ep {

using namespace pybind11::literals;

static std::vector<int32_t> words_of(const Signature& signature) {
  return {std::begin(signature.words), std::end(signature.words)};
}

static std::vector<int> ranks_in(RankSet set, int rank_block = 0) {
  std::vector<int> ranks;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (set.has(lane)) ranks.push_back(rank_block * kWarpSize + lane);
  }
  return ranks;
}

static void bind_layout(py::module_& module) {
  local_class<Nodes>(module, "Nodes")
      .def(py::init<std::vector<int>>(), "node_of"_a)
      .def("gateway", &Nodes::gateway, "source"_a, "node"_a)
      .def_property_readonly("most_links", &Nodes::most_links);

  local_class<WindowLayout>(module, "WindowLayout")
      .def(py::init([](const Nodes& nodes, size_t nvl_bytes, size_t rdma_bytes, bool low_latency) {
             return WindowLayout::of(nvl_bytes, rdma_bytes, low_latency, nodes.ranks(), nodes.most_links());
           }),
           "nodes"_a, "nvl_bytes"_a, "rdma_bytes"_a, "low_latency"_a)
      .def_property_readonly("bytes", &WindowLayout::bytes);
}

static std::shared_ptr<Window> open_window(int device, int rank, const Nodes& nodes, const std::vector<int>& pes,
                                           const std::vector<Address>& addresses, WindowLayout layout, double timeout,
                                           bool is_in_host_memory, bool sees_puts_late, bool puts_are_copies,
                                           const py::object& /*owner of the memory*/) {
  std::vector<byte*> windows;
  for (Address address : addresses) windows.push_back(pointer(address));
  const py::gil_scoped_release unlocked;
  Group group = nodes.group(rank, pes, windows);
  group.topology.sees_puts_late = sees_puts_late, group.topology.puts_are_copies = puts_are_copies;
  return std::make_shared<Window>(device, group, layout, timeout, is_in_host_memory);
}

static void bind_basics(py::module_& module) {
  local_class<Experts>(module, "Experts").def(py::init<int, int, bool>(), "per_rank"_a, "topk"_a, "wide"_a);

  py::enum_<Element>(module, "Element", py::module_local())
      .value("BFLOAT16", Element::kBfloat16)
      .value("FLOAT16", Element::kFloat16)
      .value("FLOAT32", Element::kFloat32);

  local_class<Limits>(module, "Limits")
      .def(py::init<int, int, size_t, int>(), "sms"_a, "shared_bytes"_a, "l2_bytes"_a, "blocks"_a)
      .def_readonly("sms", &Limits::sms)
      .def_readonly("shared_bytes", &Limits::shared_bytes)
      .def_readonly("l2_bytes", &Limits::l2_bytes)
      .def_readonly("blocks", &Limits::blocks);
  local_class<Event>(module, "Event")
      .def(py::init<int>(), "device"_a)
      .def("record", [](const Event& event, Address stream) { event.record(as_stream(stream)); })
      .def("wait", [](const Event& event, Address stream) { event.wait(as_stream(stream)); });
  module.def("query_limits", &query_limits, "device"_a, "sharers"_a, "physical_sms"_a = 0);
  module.def("has_atomics_on", &has_atomics_on, "device"_a, "peer"_a);
  module.def("orders_nic_writes", &orders_nic_writes, "device"_a);
  module.def("load_kernels", &load_kernels, "device"_a, kReleaseGil);
}

static void bind_records(py::module_& module) {
  py::enum_<Cause>(module, "Cause", py::module_local())
      .value("NONE", Cause::kNone)
      .value("TIMEOUT", Cause::kTimeout)
      .value("MISMATCH", Cause::kMismatch)
      .value("OVERFLOW", Cause::kOverflow)
      .value("ABANDONED", Cause::kAbandoned)
      .value("OVERWRITTEN", Cause::kOverwritten)
      .value("OUT_OF_MEMORY", Cause::kOutOfMemory);

  local_class<Failure>(module, "Failure")
      .def_readonly("cause", &Failure::cause)
      .def_readonly("reporter", &Failure::reporter)
      .def_property_readonly("ranks",
                             [](const Failure& failure) { return ranks_in(failure.ranks, failure.rank_block); })
      .def_readonly("rows", &Failure::rows)
      .def_readonly("output_rows", &Failure::output_rows)
      .def_property_readonly("ours", [](const Failure& failure) { return words_of(failure.ours); })
      .def_property_readonly("theirs", [](const Failure& failure) { return words_of(failure.theirs); });

  local_class<BadInput>(module, "BadInput")
      .def_property_readonly("kind", [](const BadInput& entry) { return int(entry.kind); })
      .def_readonly("row", &BadInput::row)
      .def_readonly("limit", &BadInput::limit)
      .def_readonly("value", &BadInput::value);
}

void bind_window(py::module_& module) {
  bind_basics(module);
  bind_records(module);
  bind_layout(module);
  local_class<Window, std::shared_ptr<Window>>(module, "Window")
      // keep_alive ties `owner` (argument 12, counting self as 1) to the Window, so the memory outlives it.
      .def(py::init(&open_window), "device"_a, "rank"_a, "nodes"_a, "pes"_a, "addresses"_a, "layout"_a, "timeout"_a,
           "is_in_host_memory"_a, "sees_puts_late"_a, "puts_are_copies"_a, "owner"_a, py::keep_alive<1, 12>())
      .def_property_readonly("ring_address", [](const Window& window) { return Address(window.ring()); })
      .def_property_readonly("region_address", [](const Window& window) { return Address(window.region()); })
      .def_property_readonly("own_state_address", [](const Window& window) { return Address(window.group().own); })
      .def("write_probes", &Window::write_probes, kReleaseGil)
      .def(
          "check_probes", [](const Window& window) { return ranks_in(window.check_probes()); }, kReleaseGil)
      .def("trace",
           [](Window& window, Address normal, Address low_latency) {
             window.trace(pointer<TraceRing>(normal), pointer<TraceRing>(low_latency));
           })
      .def("has_errors", &Window::has_errors)
      .def("failure", &Window::failure)
      .def("take_low_latency_failure", &Window::take_low_latency_failure)
      .def("take_bad_input", &Window::take_bad_input)
      .def(
          "break_off",
          [](const Window& window, Address stream, const SignatureWords& signature, Cause cause) {
            window.break_off(as_stream(stream), window.context(as_signature(signature)), cause);
          },
          kReleaseGil)
      .def("abandon", &Window::abandon, "normal"_a, "low_latency"_a);
}

}  // namespace deep_ep
