// Binds what Python needs in order to read the trace rings: their sizes, and a way to copy them from the device.
#include "layout/trace.hpp"

#include "bindings/bindings.hpp"
#include "host/device_reader.hpp"

namespace deep_ep {

void bind_trace(py::module_& module) {
  module.def("trace_layout",
             [](int ranks) { return py::make_tuple(sizeof(TraceRing), CallRecord::bytes(ranks), TraceRing::kSlots); });
  local_class<DeviceReader>(module, "DeviceReader")
      .def(py::init<int>())
      .def(
          "copy",
          [](const DeviceReader& reader, Address to, Address from, size_t bytes) {
            reader.copy(pointer(to), pointer(from), bytes);
          },
          kReleaseGil);
}

}  // namespace deep_ep
