// Keeps torch.compile out of the Python code that marey calls from inside compiled functions.
#pragma once

#include <Python.h>

namespace marey {

// Calls `call` with Dynamo's frame hook off for this thread, if torch has loaded Dynamo.
template <class Call>
PyObject* call_uncompiled(Call call) {
  static PyObject* const module_name = PyUnicode_InternFromString("torch._dynamo.eval_frame");
  static PyObject* set_hook = nullptr;
  if (set_hook == nullptr && PyDict_GetItem(PyImport_GetModuleDict(), module_name) != nullptr) {
    PyObject* module =
        PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C._dynamo.eval_frame");
    set_hook = module == nullptr ? nullptr : PyObject_GetAttrString(module, "set_eval_frame");
  }
  PyObject* hook = set_hook == nullptr ? nullptr : PyObject_CallOneArg(set_hook, Py_None);
  PyErr_Clear();
  PyObject* result = call();
  if (hook != nullptr) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallOneArg(set_hook, hook));
    Py_DECREF(hook);
    PyErr_Restore(type, value, traceback);
  }
  return result;
}

}  // namespace marey
