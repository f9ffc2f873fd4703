// What the pybind11 bindings of both modules share. Python passes sizes and stream handles as integers, and tensors as
// addresses or as objects (tensors.hpp). Nothing here links torch, so one build serves every version of it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "host/streams.hpp"
#include "layout/control.hpp"

namespace deep_ep {

namespace py = pybind11;

using Address = uintptr_t;
using SignatureWords = std::array<int32_t, Signature::kWords>;

template <class T = byte>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline cudaStream_t as_stream(Address handle) { return reinterpret_cast<cudaStream_t>(handle); }

// Reads a `Streams` of deep_ep/_common/streams.py. The caller must keep that tuple alive while it uses the result.
inline Streams as_streams(const py::tuple& fields) {
  const py::object after = fields[1], done = fields[2];
  return {as_stream(fields[0].cast<Address>()),
          after.is_none() ? std::nullopt : std::optional(as_stream(after.cast<Address>())),
          done.is_none() ? nullptr : done.cast<const Event*>()};
}

inline Signature as_signature(const SignatureWords& words) {
  Signature signature;
  std::copy(words.begin(), words.end(), signature.words);
  return signature;
}

// A launch blocks when the GPU's queue is full, which a late peer can cause. Other Python threads must be able to run
// meanwhile.
inline const py::call_guard<py::gil_scoped_release> kReleaseGil{};

// Binds a class for this module only. Both modules bind classes of the same names, and one process may load both.
template <class... T>
py::class_<T...> local_class(py::module_& module, const char* name) {
  return {module, name, py::module_local()};
}

// Sets the attributes that describe the module's build, and calls the functions below.
void bind_common(py::module_& module);

void bind_window(py::module_& module);
void bind_normal(py::module_& module);
void bind_geometry(py::module_& module);
void bind_low_latency(py::module_& module);
void bind_transfers(py::module_& module);
void bind_keys(py::module_& module);
void bind_trace(py::module_& module);

}  // namespace deep_ep
