// The parts of marey._native. Each adds its names to the module, and returns false on an error.
#pragma once

#include <Python.h>

namespace marey {

bool add_span(PyObject* module);
bool add_instants(PyObject* module);
bool add_recorder(PyObject* module);
bool add_calls(PyObject* module);
bool add_collections(PyObject* module);
bool add_source_api(PyObject* module);
bool add_fork_hooks(PyObject* module);
bool add_observers(PyObject* module);
bool add_modules(PyObject* module);
bool add_steps(PyObject* module);

bool has_open_calls(uint32_t capture_bit);

// Python's method tables hold every calling convention under one pointer type.
template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

inline PyTypeObject blank_type(const char* name, size_t size, unsigned long flags) {
  PyTypeObject type{PyVarObject_HEAD_INIT(nullptr, 0)};
  type.tp_name = name;
  type.tp_basicsize = size;
  type.tp_flags = Py_TPFLAGS_DEFAULT | flags;
  return type;
}

// Sets a TypeError unless the call has `expected` positional arguments and the first is a string.
bool check_name(const char* function, PyObject* const* args, Py_ssize_t count, Py_ssize_t expected);

}  // namespace marey
