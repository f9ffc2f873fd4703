#include "bindings/bindings.hpp"
#include "host/cuda.hpp"

namespace deep_ep {

void bind_common(py::module_& module) {
  module.attr("version") = DEEP_EP_VERSION;
  module.attr("architectures") = DEEP_EP_ARCHITECTURES;
  module.attr("has_sm90_features") = bool(DEEP_EP_HAS_SM90_FEATURES);
  module.attr("across_nodes") = kAcrossNodes;
  module.attr("cuda_version") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);
  bind_window(module);
  bind_normal(module);
  bind_low_latency(module);
}

}  // namespace deep_ep
