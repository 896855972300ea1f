#include "record/gpu/back_ends.h"
#include "record/gpu/calls.h"
#include "record/gpu/delivery.h"

namespace marey::roctracer {
namespace {

NextRecord next_record;
Flush flush_pool;
void* pool;

Direction direction_of(uint32_t kind) {
  if (kind == kHostToDevice || kind == kHostToDevice2d) return Direction::kHostToDevice;
  if (kind == kDeviceToHost || kind == kDeviceToHost2d) return Direction::kDeviceToHost;
  const bool is_on_device = kind == kDeviceToDevice || kind == kDeviceToDevice2d;
  return is_on_device ? Direction::kDeviceToDevice : Direction::kUnknown;
}

void add_record(Delivery& delivery, const Record& record) {
  if (record.domain != kOperationDomain || record.operation > kBarrier) {
    return delivery.count_unknown();
  }
  if (record.operation == kBarrier) return;  // The runtime's own markers, which do no work.
  FieldBuffer fields;
  Name name;
  if (record.operation == kDispatch && record.kind != kFill) {
    name = delivery.name_of(Category::kKernel, record.kernel_name);
  } else {
    name = record.kind == kFill
               ? delivery.name_of(Category::kMemset, "Memset (Device)")
               : delivery.name_of(Category::kMemcpy,
                                  host_or_device_copy_name(direction_of(record.kind)));
    const LaunchFacts* launch = delivery.launch_of(record.correlation);
    const uint64_t bytes = record.operation == kCopy ? record.bytes : launch ? launch->bytes : 0;
    fields.add(FieldTag::kTransfer, TransferField{bytes, 0, -1, -1});
  }
  // HIP gives each stream a queue of its own here, whichever hardware queue serves it.
  const DeviceField place{rocm_tracer.ordinal_of(record.device), static_cast<int64_t>(record.queue),
                          static_cast<int64_t>(record.correlation)};
  delivery.add({name, record.start, record.end, place}, fields);
}

void on_buffer(const char* begin, const char* end, void*) {
  without_exceptions(rocm_tracer, [&] {
    Delivery delivery(rocm_tracer);
    const auto* record = reinterpret_cast<const Record*>(begin);
    while (record + 1 <= reinterpret_cast<const Record*>(end)) {
      add_record(delivery, *record);
      if (next_record(record, &record) != 0) return delivery.count_unknown();
    }
  });
}

}  // namespace

void* connect(void* library) {
  const auto read_clock = need_symbol<GetTimestamp>(library, "roctracer_get_timestamp");
  if (pool == nullptr) {  // Never closed, because late records would be written to freed memory.
    next_record = need_symbol<NextRecord>(library, "roctracer_next_record");
    flush_pool = need_symbol<Flush>(library, "roctracer_flush_activity_expl");
    const PoolProperties properties{0, 256 << 10, nullptr, nullptr, on_buffer, nullptr};
    if (need_symbol<OpenPool>(library, "roctracer_open_pool_expl")(&properties, &pool) != 0) {
      pool = nullptr;
      throw std::runtime_error("roctracer_open_pool_expl failed");
    }
  }
  rocm_tracer.flush = [](bool) { flush_pool(pool); };
  rocm_tracer.begin_session(read_clock, CLOCK_BOOTTIME, false);
  return pool;
}

void on_call(uint32_t, uint32_t id, const void* payload, void*) {
  const VendorCall* call = find_call(rocm_tracer.runtime_calls, id);
  if (call == nullptr) return;
  const auto& data = *static_cast<const CallData*>(payload);
  const CallSite site{*call, id, data.correlation, static_cast<const char*>(payload)};
  without_exceptions(rocm_tracer, [&] {
    // roctracer does not tell whether a call failed.
    data.phase == kEnter ? enter_call(rocm_tracer, site) : leave_call(rocm_tracer, site, false);
  });
}

void on_roctx(uint32_t, uint32_t id, const void* payload, void*) {
  const auto& data = *static_cast<const RoctxData*>(payload);
  roctx::record(id, data.message, data.range);
}

}  // namespace marey::roctracer
