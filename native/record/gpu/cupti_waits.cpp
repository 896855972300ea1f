#include "record/gpu/cupti_waits.h"

#include "record/gpu/cupti_control.h"
#include "record/gpu/delivery.h"

namespace marey::cupti {
namespace {

// Where each event was last recorded.
struct RecordedEvent {
  std::atomic<uint64_t> handle, call_and_stream;
  std::atomic<uint32_t> number;
};
RecordedEvent recorded_events[4096];
std::atomic<uint32_t> last_event_number{0};

thread_local struct {
  uint64_t correlation;
  int64_t start_ns;
  WaitField field;
} open_wait;

RecordedEvent& place_of(uint64_t handle) {
  return recorded_events[handle * 0x9e3779b97f4a7c15 >> 52];
}

uint32_t stream_id_of(const CallSite& site, const CallbackData& data) {
  uint32_t id = kNoStream;
  if (site.call.stream >= 0 && site.arguments != nullptr && data.context != nullptr) {
    void* handle = load<void*>(site.arguments + site.call.stream);
    api.stream_id(data.context, handle, site.call.is_per_thread, &id);
  }
  return id;
}

// Kineto's names.
const char* name_of_wait(const VendorCall& call) {
  const bool has_event = call.operand >= 0;
  if (call.stream >= 0) return has_event ? "Stream Wait Event" : "Stream Sync";
  return has_event ? "Event Sync" : "Context Sync";
}

}  // namespace

void note_recorded_event(const CallSite& site, const CallbackData& data) {
  RecordedEvent& recorded = place_of(site.operand());
  if (recorded.handle != site.operand()) recorded.number = ++last_event_number;
  recorded.call_and_stream = outermost_call().correlation << 32 | stream_id_of(site, data);
  recorded.handle = site.operand();
}

void begin_wait(const CallSite& site) {
  open_wait = {site.correlation, clock_ns(CLOCK_MONOTONIC), {0, kNoStream, kNoStream, 0}};
  const RecordedEvent& recorded = place_of(site.operand());
  if (site.operand() == 0 || recorded.handle != site.operand()) return;
  const uint64_t call_and_stream = recorded.call_and_stream;
  open_wait.field = {call_and_stream >> 32, static_cast<uint32_t>(call_and_stream),
                     recorded.number};
}

void end_wait(const CallSite& site, const CallbackData& data) {
  const int64_t end_ns = clock_ns(CLOCK_MONOTONIC);
  const auto [correlation, token] = outermost_call();
  if (token.captures == 0 || open_wait.correlation != site.correlation) return;
  // In a graph capture it only joins two nodes.
  if (site.call.stream >= 0 && cuda_tracer.graph_captures.holds(site.stream())) return;

  const uint32_t stream = stream_id_of(site, data);
  open_wait.field.context = data.context_id;
  FieldBuffer fields;
  fields.add(FieldTag::kWait, open_wait.field);
  fields.add(FieldTag::kDevice, DeviceField{-1, stream == kNoStream ? -1 : int64_t{stream},
                                            static_cast<int64_t>(correlation)});
  const PlainName name{Category::kSync, name_of_wait(site.call)};
  ThreadState& thread = this_thread();
  const WritingGuard guard(thread);
  const uint32_t captures = started_by(token.epoch, token.captures & routing.open);
  for_each_writer(thread, captures, [&](Writer& writer, uint32_t) {
    write_interval(writer, RecordKind::kSystemInterval, name.name(), open_wait.start_ns, end_ns,
                   fields.fields());
  });
}

}  // namespace marey::cupti
