// Marks, counters and steps.
#include "python/module.h"
#include "python/names.h"
#include "python/tasks.h"
#include "python/values.h"

namespace marey {
namespace {

uint64_t step_number = 0;
PyObject* counter_keys;

void record_instant(const Name& name, PyObject* keys, PyObject* const* values) {
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  if (refresh_task(thread)) fields.add(FieldTag::kTask, thread.task);
  ArgumentEncoder encoder(fields);
  encoder.add_all(keys, values);
  encoder.report(begin_event(thread, kSpans, RecordKind::kInstant, name, fields.fields()).captures);
}

PyObject* mark(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keys) {
  if (!check_name("mark", args, count, 1)) return nullptr;
  if (is_wanted(kSpans)) record_instant(name_of_text<Category::kMark>(args[0]), keys, args + 1);
  Py_RETURN_NONE;
}

PyObject* counter(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!check_name("counter", args, count, 2)) return nullptr;
  // Checked with no capture too, so that starting one never makes a program fail.
  if (!PyNumber_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "marey.counter() needs a number as its value, not %s",
                        Py_TYPE(args[1])->tp_name);
  }
  if (!is_wanted(kSpans)) Py_RETURN_NONE;
  int overflow = 1;
  if (PyLong_CheckExact(args[1])) PyLong_AsLongLongAndOverflow(args[1], &overflow);
  PyObject* number = overflow == 0 ? Py_NewRef(args[1]) : PyNumber_Float(args[1]);
  if (number == nullptr) PyErr_Clear();  // Such as a tensor of many values: its text is kept.
  record_instant(name_of_text<Category::kCounter>(args[0]), counter_keys,
                 number != nullptr ? &number : args + 1);
  Py_XDECREF(number);
  Py_RETURN_NONE;
}

PyObject* step(PyObject*, PyObject*) {
  ++step_number;
  if (routing.live == 0) Py_RETURN_NONE;
  // Steps belong to the process, so every capture hears of them, paused or on another thread.
  const Fields number{reinterpret_cast<const char*>(&step_number), 8, 8};
  for_each_writer(this_thread(), routing.live, [&](Writer& writer, uint32_t) {
    writer.record(RecordKind::kStep, 0, writer.now(), number);
  });
  Py_RETURN_NONE;
}

PyObject* current_step(PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(step_number); }

PyMethodDef functions[] = {
    {"mark", as_method(mark), METH_FASTCALL | METH_KEYWORDS,
     "mark($module, name, /, **args)\n--\n\nRecords a moment."},
    {"counter", as_method(counter), METH_FASTCALL,
     "counter($module, name, value, /)\n--\n\nRecords the current value of a number."},
    {"step", step, METH_NOARGS,
     "step($module, /)\n--\n\nEnds the current step of the program's loop, and begins the next."},
    {"current_step", current_step, METH_NOARGS, nullptr},
    {},
};

}  // namespace

bool add_instants(PyObject* module) {
  counter_keys = Py_BuildValue("(s)", "value");
  return counter_keys != nullptr && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace marey
