// A child that was forked off another thread than the main one never finalises Python. It ends when
// its last thread does, so marey's threads would keep it alive for ever.
#include "record/python/module.h"
#include "record/python/own_threads.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace marey {
namespace {

constexpr const char* kKey = "marey.last_thread";
constexpr int kLookEveryUs = 5000;

PyObject* on_last_thread = nullptr;

bool is_first_thread() { return syscall(SYS_gettid) == getpid(); }

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030d0000
  return Py_IsFinalizing();
#else
  return _Py_IsFinalizing();
#endif
}

bool has_other_threads(const PyThreadState* spare) {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) {
    if (thread != spare && thread != PyThreadState_Get()) return true;
  }
  return false;
}

void* outlast_other_threads(void* spare) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  while (has_other_threads(static_cast<PyThreadState*>(spare))) {
    run_without_gil([] { usleep(kLookEveryUs); });
  }
  PyObject* result = PyObject_CallNoArgs(on_last_thread);
  if (result == nullptr) PyErr_WriteUnraisable(on_last_thread);
  Py_XDECREF(result);
  OwnThread::stand_down_all();
  PyGILState_Release(gil);
  return nullptr;
}

// Runs once Python has let go of the first thread, so that whoever joins that does not wait for us.
void on_watched_thread_exit(void* spare) {
  if (!is_first_thread() || !Py_IsInitialized()) return;
#if PY_VERSION_HEX >= 0x030d0000
  // Here a join waits for the system's thread too, so another one has to do our waiting.
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool may_be_joined = has_other_threads(static_cast<PyThreadState*>(spare));
  PyGILState_Release(gil);
  pthread_t waiter;
  if (may_be_joined && pthread_create(&waiter, nullptr, outlast_other_threads, spare) == 0) {
    pthread_detach(waiter);
    return;
  }
#endif
  outlast_other_threads(spare);
}

const pthread_key_t exit_key = [] {
  pthread_key_t key;
  pthread_key_create(&key, on_watched_thread_exit);
  return key;
}();

void on_state_cleared(PyObject* capsule) {
  const auto pid = reinterpret_cast<intptr_t>(PyCapsule_GetPointer(capsule, kKey));
  if (pid != getpid() || !is_first_thread() || is_finalizing()) return;
  // Python aborts if a thread takes the GIL while the interpreter has no thread state at all.
  pthread_setspecific(exit_key, PyThreadState_New(PyInterpreterState_Get()));
}

PyObject* call_after_last_thread(PyObject*, PyObject* callback) {
  Py_XSETREF(on_last_thread, Py_NewRef(callback));
  PyObject* locals = PyThreadState_GetDict();
  if (locals == nullptr || !is_first_thread()) Py_RETURN_NONE;
  pthread_setspecific(exit_key, nullptr);
  PyObject* capsule =
      PyCapsule_New(reinterpret_cast<void*>(intptr_t{getpid()}), kKey, on_state_cleared);
  const bool is_stored = capsule != nullptr && PyDict_SetItemString(locals, kKey, capsule) == 0;
  Py_XDECREF(capsule);
  return is_stored ? Py_NewRef(Py_None) : nullptr;
}

PyMethodDef last_thread_functions[] = {
    {"call_after_last_thread", call_after_last_thread, METH_O, nullptr}, {}};

}  // namespace

bool add_last_thread(PyObject* module) {
  return PyModule_AddFunctions(module, last_thread_functions) == 0;
}

}  // namespace marey
