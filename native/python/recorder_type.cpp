// marey._native.Recorder: Python's handle on one capture's file.
#include "python/module.h"
#include "python/names.h"
#include "python/sampler.h"

#include <unistd.h>

#include <system_error>

namespace marey {
namespace {

struct Recorder {
  PyObject ob_base;
  // Shared with calls that are running without the GIL. Empty once closed.
  std::shared_ptr<Capture> capture;
  pid_t pid;
};

PyTypeObject recorder_type = blank_type("marey._native.Recorder", sizeof(Recorder), 0);
PyObject* on_owner_stopped = nullptr;

// In a forked child, a recorder is its parent's and does nothing.
std::shared_ptr<Capture> capture_of(PyObject* self) {
  auto* recorder = reinterpret_cast<Recorder*>(self);
  return recorder->pid == getpid() ? recorder->capture : nullptr;
}

void leak(std::shared_ptr<Capture> capture) {
  if (capture) new std::shared_ptr<Capture>(std::move(capture));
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

PyObject* raise_os_error(int error) {
  errno = error;
  return PyErr_SetFromErrno(PyExc_OSError);
}

void tell_python_owner_stopped() {
  const auto tell = [](void*) {
    PyObject* result =
        on_owner_stopped ? PyObject_CallNoArgs(on_owner_stopped) : Py_NewRef(Py_None);
    Py_XDECREF(result);
    return result == nullptr ? -1 : 0;
  };
  Py_AddPendingCall(tell, nullptr);
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"path",          "copy_to",      "owner_path", "max_size",
                                "counter_clock", "thread_scope", nullptr};
  const char *path, *copy_to, *owner_path;
  Py_ssize_t max_size;
  int counter_clock, thread_scope;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "yyynpp", const_cast<char**>(names), &path,
                                   &copy_to, &owner_path, &max_size, &counter_clock,
                                   &thread_scope)) {
    return nullptr;
  }
  const CaptureOptions options{path,
                               copy_to,
                               owner_path,
                               static_cast<size_t>(max_size),
                               counter_clock ? ClockKind::kCounter : ClockKind::kSystem,
                               thread_scope != 0,
                               tell_python_owner_stopped};
  std::shared_ptr<Capture> capture;
  if (const int error = run_without_gil([&] { capture = std::make_shared<Capture>(options); })) {
    return raise_os_error(error);
  }
  Recorder* recorder = PyObject_New(Recorder, type);
  if (recorder == nullptr) return nullptr;
  new (&recorder->capture) std::shared_ptr<Capture>();
  recorder->pid = getpid();
  if (!capture->attach()) {
    Py_DECREF(recorder);
    return raise_os_error(EBUSY);
  }
  recorder->capture = std::move(capture);
  return &recorder->ob_base;
}

// A recorder that was not closed goes on recording until the process ends.
void dealloc(PyObject* self) {
  leak(std::move(reinterpret_cast<Recorder*>(self)->capture));
  PyObject_Free(self);
}

PyObject* add_sampler(PyObject* self, PyObject*) {
  const auto capture = capture_of(self);
  if (!capture) Py_RETURN_NONE;
  try {
    const auto sampler = std::make_shared<Sampler>(*capture);
    capture->add_worker(
        "marey-sampler", [sampler] { return sampler->tick(); }, [sampler] { sampler->finish(); });
  } catch (const std::system_error& failure) {
    return raise_os_error(failure.code().value());
  }
  Py_RETURN_NONE;
}

PyObject* start_threads(PyObject* self, PyObject*) {
  const auto capture = capture_of(self);
  return PyBool_FromLong(!capture || capture->start_threads());
}

PyObject* set_sources(PyObject* self, PyObject* mask) {
  const long sources = PyLong_AsLong(mask);
  if (sources == -1 && PyErr_Occurred()) return nullptr;
  if (const auto capture = capture_of(self)) capture->set_sources(sources);
  Py_RETURN_NONE;
}

PyObject* note(PyObject* self, PyObject* args) {
  const char *key, *text;
  if (!PyArg_ParseTuple(args, "ss", &key, &text)) return nullptr;
  const auto capture = capture_of(self);
  bool stored = !capture;
  if (capture) run_without_gil([&] { stored = capture->set_note(key, text); });
  return PyBool_FromLong(stored);
}

PyObject* set_stopped(PyObject* self, PyObject* stopped) {
  const FileState state = stopped == Py_True ? FileState::kStopped : FileState::kRecording;
  if (const auto capture = capture_of(self)) run_without_gil([&] { capture->set_state(state); });
  Py_RETURN_NONE;
}

PyObject* owner_stopped(PyObject* self, PyObject*) {
  const auto capture = capture_of(self);
  return PyBool_FromLong(capture && capture->owner_stopped());
}

PyObject* close(PyObject* self, PyObject*) {
  auto capture = capture_of(self);
  if (!capture) Py_RETURN_NONE;
  reinterpret_cast<Recorder*>(self)->capture.reset();
  capture->detach();
  bool idle = false;
  run_without_gil([&] { idle = capture->close(); });
  if (idle) {
    capture->free_slot();
    run_without_gil([&] { capture.reset(); });
  }
  leak(std::move(capture));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"add_sampler", add_sampler, METH_NOARGS, nullptr},
    {"start_threads", start_threads, METH_NOARGS, nullptr},
    {"set_sources", set_sources, METH_O, nullptr},
    {"note", note, METH_VARARGS, nullptr},
    {"set_stopped", set_stopped, METH_O, nullptr},
    {"owner_stopped", owner_stopped, METH_NOARGS, nullptr},
    {"close", close, METH_NOARGS, nullptr},
    {},
};

std::string utf8_of(PyObject* text) {
  std::string bytes;
  if (PyUnicode_Check(text)) append_utf8(bytes, text);
  return bytes;
}

PyObject* name_thread(PyObject*, PyObject* args) {
  unsigned int tid;
  PyObject* name;
  if (!PyArg_ParseTuple(args, "IU", &tid, &name)) return nullptr;
  set_thread_name(tid, utf8_of(name));
  relabel_this_thread();
  ThreadState& thread = this_thread();
  for (int slot = 0; slot < kMaxCaptures; ++slot) {
    const bool is_writing = (routing.live >> slot & 1) && thread.writers[slot] != nullptr;
    if (is_writing) thread.writers[slot]->switch_thread(&thread.label);
  }
  Py_RETURN_NONE;
}

PyObject* set_folders(PyObject*, PyObject* args) {
  PyObject *list, *own;
  if (!PyArg_ParseTuple(args, "O!U", &PyList_Type, &list, &own)) return nullptr;
  std::vector<std::string> roots;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
    roots.push_back(utf8_of(PyList_GET_ITEM(list, index)));
  }
  set_source_folders(std::move(roots), utf8_of(own));
  Py_RETURN_NONE;
}

PyObject* set_owner_callback(PyObject*, PyObject* callback) {
  Py_XSETREF(on_owner_stopped, Py_NewRef(callback));
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"name_thread", name_thread, METH_VARARGS, nullptr},
                           {"set_source_folders", set_folders, METH_VARARGS, nullptr},
                           {"set_owner_callback", set_owner_callback, METH_O, nullptr},
                           {}};

}  // namespace

bool add_recorder(PyObject* module) {
  recorder_type.tp_new = create;
  recorder_type.tp_dealloc = dealloc;
  recorder_type.tp_methods = methods;
  const std::pair<const char*, long> constants[] = {{"MAX_CAPTURES", kMaxCaptures},
                                                    {"SPANS", 1 << kSpans},
                                                    {"CALLS", 1 << kCalls},
                                                    {"SAMPLES", 1 << kSamples},
                                                    {"COLLECTIONS", 1 << kCollections},
                                                    {"OPERATORS", 1 << kOperators}};
  for (const auto& [name, value] : constants) {
    if (PyModule_AddIntConstant(module, name, value) != 0) return false;
  }
  return PyModule_AddType(module, &recorder_type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace marey
