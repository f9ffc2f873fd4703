// Reads a torch tensor through DLPack's C interface, in a twentieth of the time that its Python methods take. torch has
// that interface from 2.10 on. The structs have the layout that DLPack 1 specifies.
#pragma once

#include <optional>

#include "bindings/bindings.hpp"

namespace deep_ep::dlpack {

struct Tensor {
  byte* data;
  int32_t device_type, device_index;
  int32_t dimensions;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;  // In elements. They are valid only until the tensor changes.
  uint64_t byte_offset;

  byte* address() const { return data + byte_offset; }
  int item_bytes() const { return bits * lanes / 8; }
};

struct Interface {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, Tensor* out);
};

inline PyTypeObject* tensor_type;
inline const Interface* interface;

// Reads the instances of `type` through its interface from now on. Returns whether it has one.
inline bool use(const py::type& type) {
  const py::object offer = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  const auto* offered =
      py::isinstance<py::capsule>(offer) ? offer.cast<py::capsule>().get_pointer<Interface>() : nullptr;
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  interface = offered && offered->major == 1 && offered->describe ? offered : nullptr;
  return interface;
}

// Returns nothing if there is no interface, or if the object is no tensor that it can describe.
inline std::optional<Tensor> describe(py::handle object) {
  if (!interface || !PyObject_TypeCheck(object.ptr(), tensor_type)) return std::nullopt;
  if (Tensor tensor; interface->describe(object.ptr(), &tensor) == 0) return tensor;
  PyErr_Clear();
  return std::nullopt;
}

}  // namespace deep_ep::dlpack
