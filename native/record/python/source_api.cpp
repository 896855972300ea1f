// The recorder's side of source_api.h.
#include "record/python/module.h"
#include "record/python/modules.h"
#include "record/interpreter/names.h"
#include "record/python/observers.h"
#include "record/interpreter/tasks.h"

namespace marey {
namespace {

MAREY_HOT void add_common_fields(ThreadState& thread, const Operator& op, FieldBuffer& fields) {
  if (op.autograd != nullptr) fields.add(FieldTag::kAutograd, *op.autograd);
  if (op.category != Category::kAnnotation || !add_task_field_without_gil(thread, fields)) {
    add_context_field(thread, fields);
  }
}

__attribute__((noinline)) void* observe(ThreadState& thread, const Operator& op) {
  // A thread that Python has never seen may be one that the holder of the GIL is waiting for.
  if (PyGILState_GetThisThreadState() == nullptr) return nullptr;
  const auto kind = op.category == Category::kAnnotation ? kObservedRange : kObservedOperator;
  const uint64_t observers = choose_observers(thread, kind, op.name);
  if (observers == 0) return nullptr;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* name = PyUnicode_DecodeUTF8(op.name, std::strlen(op.name), "replace");
  PyObject* observed = name ? start_observing(observers, kind, name, nullptr) : nullptr;
  if (name == nullptr) PyErr_Clear();
  Py_XDECREF(name);
  PyGILState_Release(gil);
  return observed;
}

void end_observed(void* observed) {
  if (!may_call_observers()) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  end_observing(static_cast<PyObject*>(observed), nullptr);
  PyGILState_Release(gil);
}

MAREY_HOT Pending* lend(ThreadState& thread, const Token& token, void* observed) {
  if (token.captures == 0 && observed == nullptr) return nullptr;
  uint32_t& count = thread.pending_count;
  while (count > 0 && !thread.pending[count - 1].is_lent.load(std::memory_order_acquire)) --count;
  const bool is_pooled = count < kPooledEvents;
  Pending* pending = is_pooled ? &thread.pending[count++] : new Pending;
  pending->token = token;
  pending->observed = observed;
  pending->thread = &thread;
  pending->is_pooled = is_pooled;
  pending->is_lent.store(true, std::memory_order_relaxed);
  return pending;
}

Pending* begin(const Operator& op) {
  if (!is_wanted(kOperators)) return nullptr;
  void* observed =
      __builtin_expect(is_observed(kOperators), 0) ? observe(this_thread(), op) : nullptr;
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  add_common_fields(thread, op, fields);
  const PlainName name{op.category, op.name};
  const WritingGuard guard(thread);
  return lend(thread,
              begin_event(thread, kOperators, RecordKind::kBegin, name.name(), fields.fields()),
              observed);
}

Pending* begin_detailed(const Operator& op, std::string_view inputs, std::string_view args) {
  if (!is_wanted(kDetailedOperators)) return nullptr;
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  add_common_fields(thread, op, fields);
  bool is_whole = fields.add_optional(FieldTag::kModule, running_modules(thread));
  is_whole &= fields.add_optional(FieldTag::kArgs, args);
  is_whole &= fields.add_optional(FieldTag::kInputs, inputs);
  const PlainName name{op.category, op.name};
  const WritingGuard guard(thread);
  const Token token =
      begin_event(thread, kDetailedOperators, RecordKind::kBegin, name.name(), fields.fields());
  if (__builtin_expect(!is_whole, 0)) count_shortened(thread, token.captures);
  return lend(thread, token, nullptr);
}

void end(Pending& pending, bool detached) {
  auto* thread = static_cast<ThreadState*>(pending.thread);
  if (thread->owner.load(std::memory_order_relaxed) != thread_pointer()) thread = &this_thread();
  {
    const WritingGuard guard(*thread);
    end_event(*thread, pending.token, detached);
  }
  if (__builtin_expect(pending.observed != nullptr, 0)) end_observed(pending.observed);
}

void free_unpooled(Pending* pending) { delete pending; }

bool wants_allocations() {
  return is_wanted(kAllocations) && captures_wanting(this_thread(), kAllocations) != 0;
}

void allocation(const char* text, const AllocationField& allocation) {
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  fields.add(FieldTag::kAllocation, allocation);
  add_context_field(thread, fields);
  const PlainName name{Category::kMark, text};
  const WritingGuard guard(thread);
  begin_event(thread, kAllocations, RecordKind::kInstant, name.name(), fields.fields());
}

SourceApi api{begin,      begin_detailed,        end, free_unpooled, wants_allocations,
              allocation, enable_process_barrier};

}  // namespace

bool add_source_api(PyObject* module) {
  return PyModule_AddIntConstant(module, "SOURCE_API_ADDRESS", reinterpret_cast<long>(&api)) == 0;
}

}  // namespace marey
