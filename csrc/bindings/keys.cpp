// A faster form of `key_of` in deep_ep/_plan/keys.py, for a torch that has DLPack's C interface.
#include "bindings/dlpack.hpp"

namespace deep_ep {

// `arguments` are the set of types that values may have, the tuple of tensors, and the values.
static PyObject* key_of(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  constexpr int kMostWords = 256, kMostDimensions = 4;
  int64_t words[kMostWords];
  int used = 0;
  PyObject *allowed_types = arguments[0], *tensors = arguments[1], *const *values = arguments + 2;
  if ((count -= 2) + PyTuple_GET_SIZE(tensors) * (3 + 2 * kMostDimensions) > kMostWords) Py_RETURN_NONE;

  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(values[i]));
    if (PySet_Contains(allowed_types, type) != 1) Py_RETURN_NONE;
    words[used++] = intptr_t(type);
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); ++i) {
    PyObject* object = PyTuple_GET_ITEM(tensors, i);
    words[used++] = intptr_t(Py_TYPE(object));
    if (object == Py_None) continue;
    const auto tensor = dlpack::describe(object);
    if (!tensor || tensor->dimensions > kMostDimensions) Py_RETURN_NONE;
    words[used++] = int64_t{tensor->device_type} << 32 | uint32_t(tensor->device_index);
    words[used++] = int64_t{tensor->lanes} << 32 | tensor->type_code << 24 | tensor->bits << 16 |
                    tensor->dimensions << 8 | Address(tensor->address()) % kVectorBytes;
    for (int at = 0; at < tensor->dimensions; ++at)
      words[used++] = tensor->sizes[at], words[used++] = tensor->strides[at];
  }

  PyObject* bytes = PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words), used * sizeof(int64_t));
  PyObject* key = bytes ? PyTuple_New(1 + count) : nullptr;
  if (!key) return Py_XDECREF(bytes), nullptr;
  PyTuple_SET_ITEM(key, 0, bytes);
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SET_ITEM(key, 1 + i, Py_NewRef(values[i]));
  return key;
}

void bind_keys(py::module_& module) {
  // pybind11's handling of the arguments would take longer than the function itself.
  static PyMethodDef functions[] = {{"key_of", reinterpret_cast<PyCFunction>(key_of), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  module.def("use_dlpack", &dlpack::use);
}

}  // namespace deep_ep
