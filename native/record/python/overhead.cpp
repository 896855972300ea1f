// Slow work of marey's own on one of the program's threads, which must not be booked to the
// program.
#include "record/python/module.h"
#include "record/interpreter/names.h"
#include "record/sampler/sampler.h"
#include "record/core/events.h"

namespace marey {
namespace {

// One event stands for all of it. Its calls are not recorded, and its thread is not sampled.
PyObject* run_as_overhead(PyObject*, PyObject* args) {
  PyObject *name, *work;
  if (!PyArg_ParseTuple(args, "UO", &name, &work)) return nullptr;
  uint32_t tid = this_thread().label.tid;
  const Token token = begin_event(this_thread(), kSpans, RecordKind::kBegin,
                                  name_of_text<Category::kOverhead>(name));
  unsampled_tid = tid;
  PyThreadState_EnterTracing(PyThreadState_Get());
  PyObject* result = PyObject_CallNoArgs(work);
  PyThreadState_LeaveTracing(PyThreadState_Get());
  unsampled_tid.compare_exchange_strong(tid, 0);
  end_event(this_thread(), token);
  return result;
}

PyMethodDef overhead_functions[] = {{"run_as_overhead", run_as_overhead, METH_VARARGS, nullptr},
                                    {}};

}  // namespace

bool add_overhead(PyObject* module) {
  return PyModule_AddFunctions(module, overhead_functions) == 0;
}

}  // namespace marey
