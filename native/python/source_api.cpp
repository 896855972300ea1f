// The recorder's side of source_api.h.
#include "python/module.h"
#include "python/names.h"
#include "python/tasks.h"

namespace marey {
namespace {

Token begin(Category category, const char* text, const AutogradField* autograd) {
  if (!is_wanted(kOperators)) return {};
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  if (autograd != nullptr) fields.add(FieldTag::kAutograd, *autograd);
  if (category != Category::kAnnotation || !add_task_field_without_gil(thread, fields)) {
    add_context_field(thread, fields);
  }
  const PlainName name{category, text};
  const WritingGuard guard(thread);
  return begin_event(thread, kOperators, RecordKind::kBegin, name.name(), fields.fields());
}

void end(const Token& token, bool detached) {
  ThreadState& thread = this_thread();
  const WritingGuard guard(thread);
  end_event(thread, token, detached);
}

SourceApi api{begin, end};

}  // namespace

bool add_source_api(PyObject* module) {
  return PyModule_AddIntConstant(module, "SOURCE_API_ADDRESS", reinterpret_cast<long>(&api)) == 0;
}

}  // namespace marey
