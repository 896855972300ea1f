// marey.step(). The process counts its steps, and each capture those since its own start.
#include "record/python/module.h"
#include "record/python/steps.h"
#include "record/python/uncompiled.h"

namespace marey {
namespace {

PyObject* advance_schedules = nullptr;

uint64_t steps_taken = 0;
std::atomic<uint64_t> progress{0};
bool is_watched = false;

PyObject* note_progress(PyObject*, PyObject*) {
  progress.store(progress.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  Py_RETURN_NONE;
}

PyObject* step(PyObject*, PyObject*) {
  ++steps_taken;
  Py_DECREF(note_progress(nullptr, nullptr));
  if (routing.live == 0 && !is_watched) Py_RETURN_NONE;
  bool has_schedules = is_watched;
  const uint32_t in_scope = routing.live & (routing.process_wide | this_thread().own_captures);
  for (uint32_t rest = in_scope; rest != 0; rest &= rest - 1) {
    Capture& capture = *routing.captures[__builtin_ctz(rest)];
    has_schedules |= capture.is_scheduled;
    if (capture.is_scheduled) continue;
    ++capture.step;
    mark_step(capture, true);
  }
  if (!has_schedules || advance_schedules == nullptr) Py_RETURN_NONE;
  return call_uncompiled([] { return PyObject_CallNoArgs(advance_schedules); });
}

PyObject* set_step_callback(PyObject*, PyObject* callback) {
  Py_XSETREF(advance_schedules, Py_NewRef(callback));
  Py_RETURN_NONE;
}

PyObject* count_steps(PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(steps_taken); }

PyObject* watch_steps(PyObject*, PyObject* is_on) {
  is_watched = is_on == Py_True;
  Py_RETURN_NONE;
}

PyMethodDef steps_functions[] = {
    {"steps_taken", count_steps, METH_NOARGS, nullptr},
    {"watch_steps", watch_steps, METH_O, nullptr},
    {"note_progress", note_progress, METH_NOARGS, nullptr},
    {"step", step, METH_NOARGS,
     "step($module, /)\n--\n\nEnds the current step of the program's loop, and begins the next."},
    {"set_step_callback", set_step_callback, METH_O, nullptr},
    {},
};

}  // namespace

void mark_step(Capture& capture, bool is_recorded) {
  const Fields number{reinterpret_cast<const char*>(&capture.step), 8, 8};
  const uint32_t flags = is_recorded && capture.wants(kSpans) ? 0 : kUnrecordedStep;
  for_each_writer(this_thread(), routing.live & capture.bit(), [&](Writer& writer, uint32_t) {
    writer.record(RecordKind::kStep, flags, writer.now(), number);
  });
}

uint64_t signs_of_progress() { return progress; }

bool add_steps(PyObject* module) {
  pthread_atfork(nullptr, nullptr, [] { steps_taken = 0; });
  return PyModule_AddFunctions(module, steps_functions) == 0;
}

}  // namespace marey
