// The entry point of the core module, deep_ep._core. Importing it makes no CUDA call.
#include "bindings/bindings.hpp"
#include "host/ipc.hpp"
#include "host/pinned.hpp"

using namespace deep_ep;
using namespace pybind11::literals;

PYBIND11_MODULE(_core, module) {
  bind_common(module);
  local_class<SharedMemory>(module, "SharedMemory")
      .def(py::init<int, size_t>(), "device"_a, "bytes"_a, kReleaseGil)
      .def("handle", [](const SharedMemory& memory) { return py::bytes(memory.handle()); })
      .def(
          "connect",
          [](SharedMemory& memory, int rank, const std::vector<std::string>& handles) {
            std::vector<Address> addresses;
            for (byte* window : memory.connect(rank, handles)) addresses.push_back(Address(window));
            return addresses;
          },
          "rank"_a, "handles"_a, kReleaseGil);
  local_class<PinnedWindows>(module, "PinnedWindows")
      .def(py::init<int, size_t>(), "device"_a, "bytes"_a)
      .def("add", [](PinnedWindows& windows, int file) { return Address(windows.add(file)); }, "file"_a, kReleaseGil);
}
