// Reads torch tensors: through DLPack if torch allows it, and else through their Python methods. The caller must hold
// the GIL, and has checked the tensors. None stands for a tensor that is absent.
#pragma once

#include "bindings/dlpack.hpp"
#include "layout/ring.hpp"

namespace deep_ep {

namespace detail {

// An attribute whose name is made into a Python string only once. That string is never freed.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(PyUnicode_InternFromString(name)) {}

  py::object of(py::handle object) const { return object.attr(py::handle(name_)); }
  py::object call_on(py::handle object) const {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name_);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

 private:
  PyObject* name_;
};

inline Matrix matrix(byte* data, int64_t columns, int64_t row_stride, int64_t column_stride, int item_bytes) {
  return {data, row_stride * item_bytes, item_bytes == kWordBytes ? column_stride * kWordBytes : kWordBytes,
          int(columns * item_bytes)};
}

}  // namespace detail

template <class T = byte>
T* data_of(py::handle tensor) {
  static const detail::Attribute data_ptr("data_ptr");
  if (tensor.is_none()) return nullptr;
  const auto described = dlpack::describe(tensor);
  return pointer<T>(described ? Address(described->address()) : data_ptr.call_on(tensor).cast<Address>());
}

inline Matrix matrix_of(py::handle tensor) {
  static const detail::Attribute shape("shape"), stride("stride"), itemsize("itemsize");
  if (tensor.is_none()) return {};
  if (const auto it = dlpack::describe(tensor))
    return detail::matrix(it->address(), it->sizes[1], it->strides[0], it->strides[1], it->item_bytes());
  const py::tuple sizes = shape.of(tensor), strides = stride.call_on(tensor);
  return detail::matrix(data_of(tensor), sizes[1].cast<int64_t>(), strides[0].cast<int64_t>(),
                        strides[1].cast<int64_t>(), itemsize.of(tensor).cast<int>());
}

inline Payload payload_of(const py::tuple& tensors) {
  return {matrix_of(tensors[0]), matrix_of(tensors[1]), matrix_of(tensors[2]), matrix_of(tensors[3])};
}

// The results of a call that sends `in`. All but the scales are contiguous, so only their addresses need to be read.
inline Payload outputs_of(const py::tuple& tensors, const Payload& in, bool is_expanded) {
  const auto dense = [&](int index, int row_bytes) {
    return tensors[index].is_none() ? Matrix{} : Matrix{data_of(tensors[index]), row_bytes, kWordBytes, row_bytes};
  };
  return {dense(0, in.rows.row_bytes), dense(1, in.indices.row_bytes),
          dense(2, is_expanded ? kWordBytes : in.weights.row_bytes), matrix_of(tensors[3])};
}

}  // namespace deep_ep
