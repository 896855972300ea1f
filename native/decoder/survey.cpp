#include "decoder/survey.h"

namespace marey {

void Survey::note_event(const Record& record, std::string_view bytes, uint32_t serial) {
  const int64_t id = next_id++;
  if (bytes.size() == sizeof(Record) || !window_.holds(timeline_(record.value))) return;
  const EventFields fields = parse_fields(record, bytes);
  if (fields.task && record.kind() == RecordKind::kBegin) {
    task_span_ids[event_key(serial, record.number)] = id;
  }
  if (fields.autograd) {
    // Operators share a number until one makes a node, so the last is the one that made it.
    Flow& flow = flows[flow_key(*fields.autograd)];
    (fields.autograd->forward_thread == 0 ? flow.forward : flow.backward) = id;
    if (fields.autograd->forward_thread == 0) {
      flow.module = fields.module.empty() ? nullptr : &*modules_.emplace(fields.module).first;
    }
  }
}

void Survey::scan(std::string_view body) {
  uint32_t serial = 0, tid = 0;
  damaged_chunks += !for_each_record(body, [&](const Record& record, std::string_view bytes) {
    const RecordKind kind = record.kind();
    if (is_event(kind)) {
      note_event(record, bytes, serial);
    } else if (kind == RecordKind::kThread) {
      serial = record.number;
      tid = static_cast<uint32_t>(record.value);
      return;
    } else if (kind == RecordKind::kEndDetached) {
      if (!window_.holds(timeline_(record.value))) return;
      detached_ends[ended_key(record, bytes, serial)] = {
          record.value, tid, std::string(parse_fields(record, bytes).args)};
    } else if (kind == RecordKind::kDetach) {
      detached_ends.try_emplace(event_key(third_word(bytes), record.number));
    } else if (kind == RecordKind::kStep) {
      if (!window_.holds(timeline_(record.value))) return;
      steps.push_back({record.value, third_word(bytes), tid, record.number != kUnrecordedStep});
    } else if (kind != RecordKind::kEnd) {
      unknown_records += kind != RecordKind::kName;
      return;
    }
    last_ticks = std::max(last_ticks, record.value);
  });
}

}  // namespace marey
