// What all of the extension modules need of the C API.
#pragma once

#include <Python.h>

#include <system_error>

namespace marey {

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

// Runs `work` without the GIL. Taking the GIL back can end a daemon thread by unwinding it, which
// must not happen inside a destructor.
template <class Work>
int run_without_gil(Work work) {
  int error = 0;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::system_error& failure) {
    error = failure.code().value();
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  }
  PyEval_RestoreThread(state);
  return error;
}

// Appends and releases `item`. Releases the list too on failure.
inline void append(PyObject*& list, PyObject* item) {
  if (list != nullptr && (item == nullptr || PyList_Append(list, item) != 0)) Py_CLEAR(list);
  Py_XDECREF(item);
}

}  // namespace marey
