// The parts of marey._native. Each adds its names to the module, and returns false on an error.
#pragma once

#include <Python.h>

#include <system_error>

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
bool add_control_thread(PyObject* module);
bool add_dumps(PyObject* module);
bool add_hooks(PyObject* module);
bool add_driver_watch(PyObject* module);
bool add_gpu_tracer(PyObject* module);
bool add_environment(PyObject* module);
bool add_interruptions(PyObject* module);
bool add_last_thread(PyObject* module);
bool add_child_watch(PyObject* module);
bool add_overhead(PyObject* module);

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

// Sets a TypeError unless the call has `expected` positional arguments and the first is a string.
bool check_name(const char* function, PyObject* const* args, Py_ssize_t count, Py_ssize_t expected);

}  // namespace marey
