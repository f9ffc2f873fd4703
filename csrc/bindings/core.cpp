// deep_ep._core. Importing it makes no CUDA call.
#include "bindings/bindings.hpp"
#include "host/cuda.hpp"

PYBIND11_MODULE(_core, module) {
  module.attr("architectures") = DEEP_EP_ARCHITECTURES;
  module.attr("has_sm90_features") = bool(DEEP_EP_HAS_SM90_FEATURES);
  pybind11::register_local_exception<deep_ep::CudaError>(module, "CudaError", PyExc_RuntimeError);
  deep_ep::bind_window(module);
  deep_ep::bind_normal(module);
  deep_ep::bind_low_latency(module);
}
