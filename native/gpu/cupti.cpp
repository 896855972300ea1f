#include "gpu/back_ends.h"
#include "gpu/calls.h"
#include "gpu/delivery.h"

#include <array>

namespace marey::cupti {
namespace {

constexpr size_t kTypicalRecordSize = 208;
constexpr size_t kBuffersKeptShort = 32, kRecordsOfAShortBuffer = 256;

struct {
  GetNextRecord next_record;
  FlushAll flush_all;
  GetNumDroppedRecords count_dropped;
  GetStreamIdEx stream_id;
  uint32_t version;
} api;

// Where each event was last recorded. CUPTI can tell that too, but then slows the streams down.
struct RecordedEvent {
  std::atomic<uint64_t> event, call_and_stream;
};
RecordedEvent recorded_events[4096];

RecordedEvent& place_of(uint64_t event) {
  return recorded_events[event * 0x9e3779b97f4a7c15 >> 52];
}

void follow_events(const CallSite& site, const CallbackData& data) {
  const uint64_t event = site.operand();
  RecordedEvent& recorded = place_of(event);
  if (site.call.role == Role::kWait) {
    const uint64_t known = event != 0 && recorded.event == event ? recorded.call_and_stream + 0 : 0;
    return note_wait(cuda_tracer, site, known >> 32, static_cast<uint32_t>(known));
  }
  uint32_t stream = kNoStream;
  if (site.arguments != nullptr && data.context != nullptr) {
    void* handle = load<void*>(site.arguments + site.call.stream);
    api.stream_id(data.context, handle, site.call.is_per_thread, &stream);
  }
  recorded.call_and_stream = uint64_t{data.correlation} << 32 | stream;
  recorded.event = event;
}

template <size_t count>
const char* pick(const char* const (&names)[count], size_t index) {
  return names[index < count ? index : 0];
}

constexpr const char* kDirections[] = {"Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                       "AtoD",    "DtoA", "DtoD", "HtoH", "PtoP"};
constexpr const char* kMemories[] = {"Unknown", "Pageable", "Pinned",        "Device",
                                     "Array",   "Managed",  "Device Static", "Managed Static"};
constexpr const char* kWaits[] = {"Unknown Sync", "Event Sync", "Stream Wait Event", "Stream Sync",
                                  "Context Sync"};
constexpr const char* kOverheads[] = {"Unknown",
                                      "Buffer Flush",
                                      "Instrumentation",
                                      "Resource",
                                      "Runtime Triggered Module Loading",
                                      "Lazy Function Loading",
                                      "Command Buffer Full",
                                      "Activity Buffer Request",
                                      "UVM Activity Init"};

// A transfer's name is put together only when a chunk first needs it.
struct TransferName {
  uint8_t is_copy, direction, source, target;

  Name name() const {
    const auto describe = [](const void* source, std::string& text) {
      const auto& self = *static_cast<const TransferName*>(source);
      text = self.is_copy ? "Memcpy " : "Memset (";
      if (self.is_copy) {
        text.append(pick(kDirections, self.direction)).append(" (");
        text.append(pick(kMemories, self.source)).append(" -> ");
      }
      text.append(pick(kMemories, self.target)).append(")");
      return self.is_copy ? Category::kMemcpy : Category::kMemset;
    };
    return {mix(load<uint32_t>(reinterpret_cast<const char*>(this)), 0x6d656d), describe, this};
  }
};

template <class Record>
Work work_of(const Name& name, const Record& record) {
  return {name,       record.start,
          record.end, {record.device, record.stream, record.correlation},
          true,       {record.graph_node, record.graph}};
}

void add_kernel(Delivery& delivery, const KernelRecord& record) {
  FieldBuffer fields;
  const auto narrow = [](uint32_t size) { return static_cast<uint16_t>(size); };
  fields.add(
      FieldTag::kKernel,
      KernelField{{record.grid[0], record.grid[1], record.grid[2]},
                  {narrow(record.block[0]), narrow(record.block[1]), narrow(record.block[2])},
                  record.registers,
                  record.static_shared_memory + record.dynamic_shared_memory,
                  record.context});
  delivery.add(work_of(delivery.name_of(Category::kKernel, record.name), record), fields);
}

template <class Record>
void add_transfer(Delivery& delivery, const Record& record, TransferName name, int32_t from = -1,
                  int32_t to = -1) {
  FieldBuffer fields;
  fields.add(FieldTag::kTransfer, TransferField{record.bytes, record.context, from, to});
  delivery.add(work_of(name.name(), record), fields);
}

void add_wait(Delivery& delivery, const SynchronizationRecord& record) {
  WaitField wait{0, kNoStream, record.event, record.context};
  const LaunchFacts* call = delivery.launch_of(record.correlation);
  if (call != nullptr && call->role == static_cast<uint32_t>(Role::kWait) && call->detail != 0) {
    wait.recording_call = call->detail;
    wait.stream = call->stream;
  }
  FieldBuffer fields;
  fields.add(FieldTag::kWait, wait);
  const int64_t stream = record.stream == kNoStream ? -1 : int64_t{record.stream};
  delivery.add({delivery.name_of(Category::kSync, pick(kWaits, record.type)),
                record.start,
                record.end,
                {-1, stream, record.correlation},
                false},
               fields);
}

void add_overhead(Delivery& delivery, const OverheadRecord& record) {
  const char* text = record.type == 1 ? "Driver Compiler" : pick(kOverheads, record.type >> 16);
  FieldBuffer fields;
  delivery.add(
      {delivery.name_of(Category::kOverhead, text), record.start, record.end, {-1, 0, 0}, false},
      fields);
}

void add_record(Delivery& delivery, const void* record) {
  switch (*static_cast<const uint32_t*>(record)) {
    case kKernel:
    case kSerialKernel:
      return add_kernel(delivery, *static_cast<const KernelRecord*>(record));
    case kMemcpy: {
      const auto& copy = *static_cast<const MemcpyRecord*>(record);
      return add_transfer(delivery, copy,
                          {true, copy.direction, copy.source_memory, copy.target_memory});
    }
    case kPeerMemcpy: {
      const auto& copy = *static_cast<const PeerMemcpyRecord*>(record);
      return add_transfer(delivery, copy,
                          {true, copy.direction, copy.source_memory, copy.target_memory},
                          copy.source_device, copy.target_device);
    }
    case kMemset: {
      const auto& set = *static_cast<const MemsetRecord*>(record);
      return add_transfer(delivery, set, {false, 0, 0, static_cast<uint8_t>(set.memory)});
    }
    case kSynchronization:
      return add_wait(delivery, *static_cast<const SynchronizationRecord*>(record));
    case kOverhead:
      return add_overhead(delivery, *static_cast<const OverheadRecord*>(record));
    default:
      delivery.count_unknown();
  }
}

void deliver(uint8_t* buffer, size_t size) {
  Delivery delivery(cuda_tracer);
  void* record = nullptr;
  const uint8_t* reached = buffer;
  int status;
  while ((status = api.next_record(buffer, size, &record)) == kSuccess) {
    reached = static_cast<uint8_t*>(record) + kTypicalRecordSize;
    add_record(delivery, record);
  }
  if (status == kEndOfBuffer) return;
  // CUPTI cannot step over a record that it does not know, so the rest is lost too.
  delivery.count_unknown();
  const size_t rest = std::max<ptrdiff_t>(buffer + size - reached, 0);
  cuda_tracer.count(&Counters::device_dropped, rest / kTypicalRecordSize);
}

void flush(bool is_forced) {
  api.flush_all(is_forced ? kForcedFlush : 0);
  size_t dropped = 0;
  if (api.count_dropped(nullptr, 0, &dropped) != kSuccess) return;
  cuda_tracer.count(&Counters::device_dropped, dropped);
}

}  // namespace

void connect(void* library, uint32_t version) {
  if (api.version == 0) {
    api = {need_symbol<GetNextRecord>(library, "cuptiActivityGetNextRecord"),
           need_symbol<FlushAll>(library, "cuptiActivityFlushAll"),
           need_symbol<GetNumDroppedRecords>(library, "cuptiActivityGetNumDroppedRecords"),
           need_symbol<GetStreamIdEx>(library, "cuptiGetStreamIdEx"), version};
  }
  buffers.allocate();
  cuda_tracer.flush = flush;
  cuda_tracer.begin_session(need_symbol<GetTimestamp>(library, "cuptiGetTimestamp"), CLOCK_REALTIME,
                            true);
}

void on_call(void*, uint32_t domain, uint32_t id, const void* payload) {
  if (domain != kDriverDomain && domain != kRuntimeDomain) return;
  Tracer& tracer = cuda_tracer;
  const VendorCall* call =
      find_call(domain == kDriverDomain ? tracer.driver_calls : tracer.runtime_calls, id);
  if (call == nullptr) return;
  const auto& data = *static_cast<const CallbackData*>(payload);
  const CallSite site{*call, id, data.correlation, static_cast<const char*>(data.parameters)};
  without_exceptions(tracer, [&] {
    if (data.site == kEnter) {
      enter_call(tracer, site);
      if (call->role == Role::kWait) follow_events(site, data);
      return;
    }
    const bool has_failed = data.result != nullptr && *data.result != 0;
    // Only now is the stream known to be a valid one.
    if (call->role == Role::kRecordEvent && !has_failed) follow_events(site, data);
    leave_call(tracer, site, has_failed);
  });
}

void on_buffer_requested(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = buffers.lend();
  if (*buffer == nullptr && api.version < kFirstVersionThatTakesNoBuffer) {
    *buffer = buffers.scratch();
  }
  *size = *buffer == nullptr ? 0 : BufferPool::kBufferSize;
  // A busy GPU's buffer comes back only once it is full. But a deep queue needs all the room.
  *most_records = buffers.is_among_first(*buffer, kBuffersKeptShort) ? kRecordsOfAShortBuffer : 0;
}

void on_buffer_completed(void*, uint32_t, uint8_t* buffer, size_t, size_t valid_size) {
  if (buffer == buffers.scratch()) {
    const size_t about = (valid_size + kTypicalRecordSize - 1) / kTypicalRecordSize;
    cuda_tracer.count(&Counters::device_dropped, about);
  } else if (buffers.owns(buffer)) {  // Or else it is another tool's.
    without_exceptions(cuda_tracer, [&] { deliver(buffer, valid_size); });
    buffers.take_back(buffer);
  }
}

uint64_t on_timestamp() {
  if (gives_ticks.load(std::memory_order_relaxed)) return read_ticks(ClockKind::kCounter);
  return clock_ns(CLOCK_REALTIME);
}

}  // namespace marey::cupti
