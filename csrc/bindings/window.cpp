#include "host/window.hpp"

#include "bindings/bindings.hpp"
#include "host/device.hpp"

namespace deep_ep {

using namespace pybind11::literals;

static std::vector<int32_t> words_of(const Signature& signature) {
  return {std::begin(signature.words), std::end(signature.words)};
}

static void bind_basics(py::module_& module) {
  py::class_<Experts>(module, "Experts").def(py::init<int, int, bool>(), "per_rank"_a, "topk"_a, "wide"_a);

  py::enum_<Element>(module, "Element")
      .value("BFLOAT16", Element::kBfloat16)
      .value("FLOAT16", Element::kFloat16)
      .value("FLOAT32", Element::kFloat32);

  py::class_<Limits>(module, "Limits")
      .def(py::init<int, int, size_t, int>(), "sms"_a, "shared_bytes"_a, "l2_bytes"_a, "blocks"_a)
      .def_readonly("sms", &Limits::sms)
      .def_readonly("shared_bytes", &Limits::shared_bytes)
      .def_readonly("l2_bytes", &Limits::l2_bytes)
      .def_readonly("blocks", &Limits::blocks);
  module.def("query_limits", &query_limits, "device"_a, "sharers"_a);
  module.def("load_kernels", &load_kernels, "device"_a, kUnlocked);
}

static void bind_records(py::module_& module) {
  py::enum_<Cause>(module, "Cause")
      .value("TIMEOUT", Cause::kTimeout)
      .value("MISMATCH", Cause::kMismatch)
      .value("OVERFLOW", Cause::kOverflow)
      .value("ABANDONED", Cause::kAbandoned)
      .value("OVERWRITTEN", Cause::kOverwritten);

  py::class_<Failure>(module, "Failure")
      .def_readonly("cause", &Failure::cause)
      .def_readonly("reporter", &Failure::reporter)
      .def_property_readonly("rank_bits", [](const Failure& failure) { return failure.ranks.bits; })
      .def_readonly("rows", &Failure::rows)
      .def_readonly("capacity", &Failure::capacity)
      .def_property_readonly("ours", [](const Failure& failure) { return words_of(failure.ours); })
      .def_property_readonly("theirs", [](const Failure& failure) { return words_of(failure.theirs); });

  py::class_<BadExpert>(module, "BadExpert")
      .def_readonly("id", &BadExpert::id)
      .def_readonly("token", &BadExpert::token)
      .def_readonly("experts", &BadExpert::experts);
}

void bind_window(py::module_& module) {
  bind_basics(module);
  bind_records(module);
  py::class_<Window, std::shared_ptr<Window>>(module, "Window")
      .def(py::init([](int device, int rank, int ranks, size_t ring_bytes, size_t region_bytes, double timeout) {
             const py::gil_scoped_release unlocked;
             return std::make_shared<Window>(device, rank, ranks, WindowLayout{ring_bytes, region_bytes}, timeout);
           }),
           "device"_a, "rank"_a, "ranks"_a, "ring_bytes"_a, "region_bytes"_a, "timeout"_a)
      .def("ipc_handle", [](const Window& window) { return py::bytes(window.ipc_handle()); })
      .def("connect", &Window::connect, "handles"_a, kUnlocked)
      .def_property_readonly("ring_address", [](const Window& window) { return Address(window.ring()); })
      .def_property_readonly("region_address", [](const Window& window) { return Address(window.region()); })
      .def("has_news", &Window::has_news)
      .def("failure", &Window::failure)
      .def("take_low_latency_failure", &Window::take_low_latency_failure)
      .def("take_bad_expert", &Window::take_bad_expert)
      .def("abandon", &Window::abandon);
}

}  // namespace deep_ep
