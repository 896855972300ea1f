#include "record/python/interruptions.h"

#include "record/python/module.h"

namespace marey {
namespace {

bool is_or_holds(PyObject* value, const void* wanted) {
  const Py_ssize_t size = PyTuple_CheckExact(value) ? PyTuple_GET_SIZE(value) : 0;
  return value == wanted || (size > 0 && PyTuple_GET_ITEM(value, size - 1) == wanted);
}

// A handler's last argument is the frame that it interrupts, which also passes for its caller.
bool is_signal_handler(PyFrameObject* frame) {
  PyFrameObject* caller = PyFrame_GetBack(frame);
  PyObject* locals = caller ? PyFrame_GetLocals(frame) : nullptr;
  PyObject* values = locals ? PyMapping_Values(locals) : nullptr;
  bool found = false;
  for (Py_ssize_t index = 0; values != nullptr && index < PyList_GET_SIZE(values); ++index) {
    found |= is_or_holds(PyList_GET_ITEM(values, index), caller);
  }
  for (PyObject* object : {values, locals, reinterpret_cast<PyObject*>(caller)}) Py_XDECREF(object);
  PyErr_Clear();
  return found;
}

bool is_from_signal(PyObject* error) {
  PyObject* traceback = PyException_GetTraceback(error);
  bool found = PyErr_GivenExceptionMatches(error, PyExc_KeyboardInterrupt);
  for (auto* entry = reinterpret_cast<PyTracebackObject*>(traceback); entry != nullptr && !found;
       entry = entry->tb_next) {
    found = is_signal_handler(entry->tb_frame);
  }
  Py_XDECREF(traceback);
  return found;
}

int raise_again(void* pointer) {
  auto* error = static_cast<PyObject*>(pointer);
  PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
  return -1;
}

PyObject* is_interruption(PyObject*, PyObject* error) {
  return PyBool_FromLong(PyExceptionInstance_Check(error) && is_from_signal(error));
}

PyMethodDef interruption_functions[] = {{"is_interruption", is_interruption, METH_O, nullptr}, {}};

}  // namespace

void swallow_error() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(error, traceback);
  // Pending calls run on the main thread, as handlers do.
  const bool is_queued =
      error != nullptr && is_from_signal(error) && Py_AddPendingCall(raise_again, error) == 0;
  for (PyObject* object : {type, traceback, is_queued ? nullptr : error}) Py_XDECREF(object);
}

bool add_interruptions(PyObject* module) {
  return PyModule_AddFunctions(module, interruption_functions) == 0;
}

}  // namespace marey
