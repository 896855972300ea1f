#include "record/interpreter/annotations.h"

#include "record/interpreter/names.h"
#include "record/interpreter/tasks.h"

namespace marey {
namespace {

constexpr size_t kLongestDomain = 1000;

void put_text(std::string& args, std::string_view text) {
  const auto length = static_cast<uint16_t>(std::min(text.size(), kLongestDomain));
  args += static_cast<char>(ValueTag::kText);
  args.append(reinterpret_cast<const char*>(&length), sizeof length).append(text, 0, length);
}

}  // namespace

Token begin_annotation(const Annotation& annotation, AnnotationKind kind) {
  ThreadState& thread = this_thread();
  FieldBuffer fields;
  const bool is_mark = kind == AnnotationKind::kMark;
  if (is_mark || !add_task_field_without_gil(thread, fields)) add_context_field(thread, fields);
  if (!is_mark) fields.add_flag(FieldTag::kNvtx);
  if (!annotation.domain.empty()) {
    put_text(fields.args(), "domain");
    put_text(fields.args(), annotation.domain);
  }
  if (annotation.payload_type != ValueTag::kNull) {
    put_text(fields.args(), "payload");
    fields.args() += static_cast<char>(annotation.payload_type);
    fields.args().append(reinterpret_cast<const char*>(&annotation.payload), 8);
  }
  const PlainName name{is_mark ? Category::kMark : Category::kAnnotation, annotation.name};
  const RecordKind record = is_mark                           ? RecordKind::kInstant
                            : kind == AnnotationKind::kPushed ? RecordKind::kBegin
                                                              : RecordKind::kBeginLoose;
  const WritingGuard guard(thread);
  return begin_event(thread, kNvtx, record, name.name(), fields.fields());
}

void end_annotation(const Token& token) {
  ThreadState& thread = this_thread();
  const WritingGuard guard(thread);
  end_event(thread, token);
}

}  // namespace marey
