// The recorder's side of source_api.h.
#include "python/module.h"
#include "python/modules.h"
#include "python/names.h"
#include "python/observers.h"
#include "python/tasks.h"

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
  const uint64_t observers = choose_observers(thread, kind);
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

Token begin(const Operator& op, void** observed) {
  if (!is_wanted(kOperators)) return {};
  if (__builtin_expect(is_observed(kOperators), 0)) *observed = observe(this_thread(), op);
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  add_common_fields(thread, op, fields);
  const PlainName name{op.category, op.name};
  const WritingGuard guard(thread);
  return begin_event(thread, kOperators, RecordKind::kBegin, name.name(), fields.fields());
}

Token begin_detailed(const Operator& op, std::string_view inputs, std::string_view args) {
  if (!is_wanted(kDetailedOperators)) return {};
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
  return token;
}

void end(const Token& token, bool detached) {
  ThreadState& thread = this_thread();
  const WritingGuard guard(thread);
  end_event(thread, token, detached);
}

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

SourceApi api{begin, begin_detailed, end, end_observed, wants_allocations, allocation};

}  // namespace

bool add_source_api(PyObject* module) {
  return PyModule_AddIntConstant(module, "SOURCE_API_ADDRESS", reinterpret_cast<long>(&api)) == 0;
}

}  // namespace marey
