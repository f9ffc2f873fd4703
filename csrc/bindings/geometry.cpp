// Binds the launch geometry of normal mode. Only the tests, the wheel audit and the network model ask for it.
#include "host/geometry.hpp"

#include "bindings/bindings.hpp"

namespace deep_ep {

using namespace pybind11::literals;

// The fields of each Matrix of a Payload.
using PayloadFields = std::array<std::tuple<Address, int64_t, int64_t, int>, 4>;

static Payload as_payload(const PayloadFields& fields) {
  const auto matrix = [&](int index) {
    const auto& [data, row_stride, word_stride, row_bytes] = fields[index];
    return Matrix{pointer(data), row_stride, word_stride, row_bytes};
  };
  return {matrix(0), matrix(1), matrix(2), matrix(3)};
}

void bind_geometry(py::module_& module) {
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

}  // namespace deep_ep
