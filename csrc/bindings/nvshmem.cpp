// The entry point of the nvshmem module. Importing it needs NVSHMEM's host library, but makes no NVSHMEM or CUDA call.
#if __has_include(<c_api/nvshmem_version.h>)  // From NVSHMEM 3.9 on.
#include <c_api/nvshmem_version.h>
#else
#include <non_abi/nvshmem_version.h>
#endif

#include "bindings/bindings.hpp"
#include "host/kernels.hpp"
#include "host/network.hpp"

using namespace deep_ep;
using namespace pybind11::literals;

// Launches a kernel that ends when everything that this rank has sent has landed.
static void launch_drain(int device, Address stream) {
  const DeviceGuard guard(device);
  kDrainKernel.launch({1, kWarpSize}, as_stream(stream), {});
}

PYBIND11_MODULE(_nvshmem, module) {
  bind_common(module);
  module.attr("nvshmem_version") =
      py::make_tuple(NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION);
  // These two come from the table in wheels/variants.py: the first release of NVSHMEM with each layout of IBGDA's
  // queues, and the newest release in that table.
  module.attr("ibgda_layouts") = DEEP_EP_IBGDA_LAYOUTS;
  module.attr("newest_nvshmem") = DEEP_EP_NEWEST_NVSHMEM;
  module.def("join_network", &join_network, kReleaseGil);
  module.def("launch_drain", &launch_drain, "device"_a, "stream"_a, kReleaseGil);
  // For benchmarks/network_model.py: the sizes of normal mode's small puts.
  module.def("message_bytes", [](int ranks, int local_experts) {
    return py::dict("header"_a = sizeof(CallHeader), "counts"_a = Handshake::bytes_with_counts(ranks, local_experts),
                    "bitmap"_a = sizeof(LinkControl::NodeBitmaps) / kWarpSize, "bitmap_tokens"_a = Numbering::kTokens);
  });
}
