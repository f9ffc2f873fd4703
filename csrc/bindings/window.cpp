#include "host/window.hpp"

#include "bindings/bindings.hpp"

namespace deep_ep {

using namespace pybind11::literals;

static void bind_records(py::module_& module) {
  py::enum_<Cause>(module, "Cause")
      .value("TIMEOUT", Cause::kTimeout)
      .value("MISMATCH", Cause::kMismatch)
      .value("OVERFLOW", Cause::kOverflow)
      .value("ABANDONED", Cause::kAbandoned);

  py::class_<Hello>(module, "Hello")
      .def_property_readonly("signature",
                             [](const Hello& hello) {
                               return std::vector<int32_t>(std::begin(hello.signature.words),
                                                           std::end(hello.signature.words));
                             })
      .def_readonly("route", &Hello::route);

  py::class_<Failure>(module, "Failure")
      .def_readonly("cause", &Failure::cause)
      .def_readonly("reporter", &Failure::reporter)
      .def_property_readonly("rank_bits", [](const Failure& failure) { return failure.ranks.bits; })
      .def_readonly("rows", &Failure::rows)
      .def_readonly("capacity", &Failure::capacity)
      .def_readonly("ours", &Failure::ours)
      .def_readonly("theirs", &Failure::theirs);

  py::class_<BadExpert>(module, "BadExpert")
      .def_readonly("id", &BadExpert::id)
      .def_readonly("token", &BadExpert::token)
      .def_readonly("experts", &BadExpert::experts);
}

void bind_window(py::module_& module) {
  bind_records(module);
  py::class_<Window, std::shared_ptr<Window>>(module, "Window")
      .def(py::init([](int device, int rank, int ranks, size_t ring_bytes, size_t region_bytes, double timeout) {
             const py::gil_scoped_release unlocked;
             return std::make_shared<Window>(device, rank, ranks, WindowLayout{ring_bytes, region_bytes}, timeout);
           }),
           "device"_a, "rank"_a, "ranks"_a, "ring_bytes"_a, "region_bytes"_a, "timeout"_a)
      .def("ipc_handle", [](const Window& window) { return py::bytes(window.ipc_handle()); })
      .def("connect", &Window::connect, "handles"_a, py::call_guard<py::gil_scoped_release>())
      .def_property_readonly("ring_address", [](const Window& window) { return Address(window.ring()); })
      .def_property_readonly("region_address", [](const Window& window) { return Address(window.region()); })
      .def("failure", &Window::failure)
      .def("take_bad_expert", &Window::take_bad_expert)
      .def("abandon", &Window::abandon);
}

}  // namespace deep_ep
