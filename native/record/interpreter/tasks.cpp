#include "record/interpreter/tasks.h"

#include "record/interpreter/own_frame.h"

namespace marey {
namespace {

PyObject* parent_variable;
PyObject* module_name;
PyObject* greenlet_module_name;
PyObject* get_running_loop;
PyObject* current_task;  // A function, or on 3.11 a dictionary by loop.

// Only asyncio's C half is called, so no Python code runs inside a span's start.
bool find_asyncio() {
  if (current_task != nullptr) return true;
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  if (module == nullptr) return false;
  get_running_loop = PyObject_GetAttrString(module, "_get_running_loop");
  if (get_running_loop == nullptr) return false;
  current_task = PyObject_GetAttrString(
      module, PY_VERSION_HEX >= 0x030c0000 ? "current_task" : "_current_tasks");
  return current_task != nullptr;
}

uint64_t running_task_address() {
  PyObject* loop = find_asyncio() ? PyObject_CallNoArgs(get_running_loop) : nullptr;
  PyObject* task = nullptr;
  if (loop != nullptr && loop != Py_None) {
    task = PyDict_Check(current_task) ? Py_XNewRef(PyDict_GetItem(current_task, loop))
                                      : PyObject_CallOneArg(current_task, loop);
  }
  const uint64_t address = task == Py_None ? 0 : reinterpret_cast<uint64_t>(task);
  Py_XDECREF(task);
  Py_XDECREF(loop);
  return address;
}

// 0 in a thread's main greenlet. Only greenlet's C half is called.
uint64_t running_greenlet_address() {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), greenlet_module_name);
  PyObject* current = module ? PyObject_CallMethod(module, "getcurrent", nullptr) : nullptr;
  // A subclass could make `parent` a property, so it is asked of the base class.
  PyObject* base = current ? PyObject_GetAttrString(module, "greenlet") : nullptr;
  PyObject* getter = base ? PyObject_GetAttrString(base, "parent") : nullptr;
  PyObject* parent = getter ? PyObject_CallMethod(getter, "__get__", "O", current) : nullptr;
  const bool is_child = parent != nullptr && parent != Py_None;
  // A new greenlet has no context until one is asked for, and events without the GIL need it.
  if (is_child) Py_XDECREF(PyContext_CopyCurrent());
  for (PyObject* each : {parent, getter, base, current}) Py_XDECREF(each);
  return is_child ? reinterpret_cast<uint64_t>(current) : 0;
}

}  // namespace

bool init_tasks() {
  module_name = PyUnicode_InternFromString("_asyncio");
  parent_variable = PyContextVar_New("marey.parent_span", nullptr);
  greenlet_module_name = PyUnicode_InternFromString("greenlet._greenlet");
  return module_name != nullptr && greenlet_module_name != nullptr && parent_variable != nullptr;
}

void find_task(ThreadState& thread, PyThreadState* interpreter_thread) {
  PyObject* parent = nullptr;
  PyContextVar_Get(parent_variable, nullptr, &parent);
  uint64_t task = interpreter_thread->context == nullptr ? 0 : running_task_address();
  PyErr_Clear();
  if (task == 0) task = running_greenlet_address();
  thread.task = {reinterpret_cast<uint64_t>(interpreter_thread->context), task,
                 parent == nullptr ? 0 : PyLong_AsUnsignedLongLong(parent)};
  Py_XDECREF(parent);
  PyErr_Clear();
  thread.has_run_tasks |= thread.task.task != 0;
  thread.context_version = interpreter_thread->context_ver;
}

bool is_in_coroutine(const PyThreadState* own) {
  for (OwnFrame frame(own); frame; frame = frame.caller()) {
    const PyCodeObject* code = frame.code();
    if (code != nullptr && (code->co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR))) return true;
  }
  return false;
}

PyObject* offer_as_parent(const Token& token) {
  PyObject* key = PyLong_FromUnsignedLongLong(event_key(token.thread, token.number));
  PyObject* offer = key == nullptr ? nullptr : PyContextVar_Set(parent_variable, key);
  Py_XDECREF(key);
  if (offer == nullptr) PyErr_Clear();
  return offer;
}

void withdraw_as_parent(PyObject* offer) {
  // Fails if the span ends in another context, which then has nothing to undo.
  if (!PyContext_CheckExact(offer) && PyContextVar_Reset(parent_variable, offer) != 0)
    PyErr_Clear();
  Py_DECREF(offer);
  this_thread().context_version = UINT64_MAX;
}

}  // namespace marey
