// Marks and counters.
#include "record/python/module.h"
#include "record/interpreter/names.h"
#include "record/interpreter/tasks.h"
#include "record/python/values.h"

namespace marey {
namespace {

PyObject* counter_keys;

bool is_recorded() { return is_wanted(kSpans) && captures_wanting(this_thread(), kSpans) != 0; }

void record_instant(const Name& name, PyObject* keys, PyObject* const* values) {
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  if (refresh_task(thread)) fields.add(FieldTag::kTask, thread.task);
  ArgumentEncoder encoder(fields);
  encoder.add_all(keys, values);
  encoder.report(begin_event(thread, kSpans, RecordKind::kInstant, name, fields.fields()).captures);
}

// float() of a tensor that has a gradient warns, and item() does not.
PyObject* as_float(PyObject* value) {
  if (PyFloat_Check(value) || !PyObject_HasAttrString(value, "item")) return PyNumber_Float(value);
  PyObject* item = PyObject_CallMethod(value, "item", nullptr);
  PyObject* number = item == nullptr ? nullptr : PyNumber_Float(item);
  Py_XDECREF(item);
  return number;
}

PyObject* add_mark(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keys) {
  if (!check_name("mark", args, count, 1)) return nullptr;
  if (is_recorded()) record_instant(name_of_text<Category::kMark>(args[0]), keys, args + 1);
  Py_RETURN_NONE;
}

PyObject* counter(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!check_name("counter", args, count, 2)) return nullptr;
  // Checked with no capture too, so that starting one never makes a program fail.
  if (!PyNumber_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "marey.counter() needs a number as its value, not %s",
                        Py_TYPE(args[1])->tp_name);
  }
  if (!is_recorded()) Py_RETURN_NONE;
  int overflow = 1;
  if (PyLong_CheckExact(args[1])) PyLong_AsLongLongAndOverflow(args[1], &overflow);
  PyObject* number = overflow == 0 ? Py_NewRef(args[1]) : as_float(args[1]);
  if (number == nullptr) swallow_error();  // Such as a tensor of many values: its text is kept.
  record_instant(name_of_text<Category::kCounter>(args[0]), counter_keys,
                 number != nullptr ? &number : args + 1);
  Py_XDECREF(number);
  Py_RETURN_NONE;
}

PyMethodDef instants_functions[] = {
    {"mark", as_method(add_mark), METH_FASTCALL | METH_KEYWORDS,
     "mark($module, name, /, **args)\n--\n\nRecords a moment."},
    {"counter", as_method(counter), METH_FASTCALL,
     "counter($module, name, value, /)\n--\n\nRecords the current value of a number."},
    {},
};

}  // namespace

bool add_instants(PyObject* module) {
  counter_keys = Py_BuildValue("(s)", "value");
  return counter_keys != nullptr && PyModule_AddFunctions(module, instants_functions) == 0;
}

}  // namespace marey
