// Tells which asyncio task or greenlet an event belongs to, and which span a new task inherits.
#pragma once

#include <Python.h>

#include "record/core/events.h"

namespace marey {

bool init_tasks();
void find_task(ThreadState& thread, PyThreadState* interpreter_thread);

// True inside a task, or in a context copied from one. Needs the GIL.
MAREY_HOT bool refresh_task(ThreadState& thread) {
  PyThreadState* interpreter_thread = PyThreadState_Get();
  // Every switch of task or of greenlet counts this version up.
  if (interpreter_thread->context_ver != thread.context_version) {
    find_task(thread, interpreter_thread);
  }
  return (thread.task.task | thread.task.inherited_parent) != 0;
}

// Makes the span the parent of tasks created from now on. Returns what `withdraw` needs, or null.
PyObject* offer_as_parent(const Token& token);
// For a span that may outlive its task: no later task can then be mistaken for that one by getting
// the same addresses. Also goes to `withdraw`.
inline PyObject* pin_context() { return Py_XNewRef(PyThreadState_Get()->context); }
void withdraw_as_parent(PyObject* offer);

// Whether the calling thread is running a coroutine. Needs no GIL.
bool is_in_coroutine(const PyThreadState* own);

// For a range that may stay open across an `await`, but begins without the GIL. Its context stands
// in for its task. Returns false outside a task.
inline bool add_task_field_without_gil(ThreadState& thread, FieldBuffer& fields) {
  const PyThreadState* own = PyGILState_GetThisThreadState();
  if (own == nullptr || own->context == nullptr || !is_in_coroutine(own)) return false;
  const auto context = reinterpret_cast<uint64_t>(own->context);
  fields.add(FieldTag::kTask, TaskField{context, context, 0});
  return thread.has_run_tasks = true;
}

// For events made with or without the GIL, which the reader puts in the task that has this context.
MAREY_HOT void add_context_field(const ThreadState& thread, FieldBuffer& fields) {
  if (__builtin_expect(!thread.has_run_tasks, 1)) return;
  const PyThreadState* own = PyGILState_GetThisThreadState();
  if (own != nullptr && own->context != nullptr) {
    fields.add(FieldTag::kContext, reinterpret_cast<uint64_t>(own->context));
  }
}

}  // namespace marey
