#include <hsa/hsa.h>
#include <roctracer/roctracer_ext.h>
#include <roctracer/roctracer_roctx.h>

#include <algorithm>
#include <cstring>

#include "buffer.h"
#include "tracing.h"

// It includes nothing itself, so it comes last.
#include <hip/amd_detail/hip_runtime_prof.h>

namespace {

using sim::Work;

struct Entry {
  roctracer_record_t record;
  std::string name;
};

using Pool = sim::Buffer<Entry>;

struct Subscription {
  roctracer_rtapi_callback_t callback;
  void* argument;
};

std::atomic<Subscription*> subscription, roctx_subscription;
std::atomic<Pool*> enabled_pool, default_pool;
std::atomic<uint64_t> last_correlation;
thread_local uint64_t current_correlation;

void count_domains() { sim::dial("roctracer_domains") = !!subscription + !!enabled_pool; }

std::pair<activity_op_t, activity_kind_t> classify(const sim::Command& command) {
  switch (command.work) {
    case Work::kKernel:
      return {HIP_OP_ID_DISPATCH, command.in_graph ? kHipVdiCommandTask : kHipVdiCommandKernel};
    case Work::kToDevice:
      return {HIP_OP_ID_COPY, kHipHipVdiMemcpyHostToDevice};
    case Work::kToHost:
      return {HIP_OP_ID_COPY, kHipVdiMemcpyDeviceToHost};
    case Work::kWithinDevice:
      return {HIP_OP_ID_COPY, kHipVdiMemcpyDeviceToDevice};
    case Work::kFill:
      return {HIP_OP_ID_COPY, kHipVdiFillMemory};
    case Work::kBarrier:
      return {HIP_OP_ID_BARRIER, 0};
    default:
      return {HIP_OP_ID_NUMBER + 4, 0x4242};
  }
}

// What completes once tracing is off is lost.
void report(const sim::Command& command, uint64_t correlation) {
  Pool* pool = enabled_pool;
  if (!pool) return;
  Entry entry{{}, command.plan.nameless || command.work != Work::kKernel ? "" : command.name};
  roctracer_record_t& record = entry.record;
  record.domain = ACTIVITY_DOMAIN_HIP_OPS;
  std::tie(record.op, record.kind) = classify(command);
  record.correlation_id = correlation;
  record.begin_ns = command.start;
  record.end_ns = command.end;
  record.device_id = sim::kSockets + command.device;
  record.queue_id = command.queue;
  record.bytes = command.bytes;
  pool->write(entry, sizeof record + entry.name.size(), command.plan.fills_buffer);
}

// Names live only as long as the callback.
void deliver(const roctracer_properties_t& tool, std::vector<Entry>& entries) {
  std::vector<roctracer_record_t> records;
  for (Entry& entry : entries) {
    records.push_back(entry.record);
    if (!entry.name.empty()) records.back().kernel_name = entry.name.c_str();
  }
  auto* begin = reinterpret_cast<char*>(records.data());
  size_t size = records.size() * sizeof records[0];
  tool.buffer_callback_fun(begin, begin + size, tool.buffer_callback_arg);
  for (Entry& entry : entries) std::fill(entry.name.begin(), entry.name.end(), '?');
  explicit_bzero(begin, size);
}

void announce(const sim::Call& call, activity_api_phase_t phase) {
  call.roctracer_data->phase = phase;
  if (Subscription* tool = subscription) {
    tool->callback(ACTIVITY_DOMAIN_HIP_API, call.roctracer_id, call.roctracer_data, tool->argument);
  }
}

struct Roctracer : sim::Tracer {
  std::function<void()> enter(const sim::Call& call) override {
    if (!subscription || sim::dial("roctracer_is_stopped")) return {};
    thread_local uint64_t phase_data;
    call.roctracer_data->phase_data = &phase_data;
    call.roctracer_data->correlation_id = current_correlation = ++last_correlation;
    announce(call, ACTIVITY_API_PHASE_ENTER);
    return [call] {
      announce(call, ACTIVITY_API_PHASE_EXIT);
      current_correlation = 0;
    };
  }

  void enqueue(sim::Command& command) override {
    if (!enabled_pool || sim::dial("roctracer_is_stopped")) return;
    command.on_retire = [id = current_correlation](const sim::Command& done) { report(done, id); };
  }
};

template <typename Value>
roctracer_status_t switch_to(std::atomic<Value*>& slot, Value* value) {
  static Roctracer tracer;
  if (value && sim::dial("refuses_tracing")) return ROCTRACER_STATUS_ERROR;
  sim_register_roctracer(&tracer);
  slot = value;
  count_domains();
  if (subscription && enabled_pool) sim::pause_for(sim::dial("start_delay_ns"));
  return ROCTRACER_STATUS_SUCCESS;
}

}  // namespace

extern "C" void sim_set(const char* name, int64_t value);

void sim_roctx_for_roctracer(int operation, const char* message, uint64_t range) {
  roctx_api_data_t data{};
  data.args.message = message;
  data.args.id = range;
  if (Subscription* tool = roctx_subscription) {
    tool->callback(ACTIVITY_DOMAIN_ROCTX, operation, &data, tool->argument);
  }
}

roctracer_pool_t* roctracer_default_pool() { return default_pool; }

// Only Kineto calls it here, for a pool that it then never uses.
roctracer_status_t roctracer_open_pool(const roctracer_properties_t*) {
  default_pool = new Pool(4096, [](std::vector<Entry>&) {});
  return ROCTRACER_STATUS_SUCCESS;
}

void roctracer_start() { sim_set("roctracer_is_stopped", 0); }

uint32_t roctracer_version_major() {
  int64_t chosen = sim::dial("roctracer_major");
  return chosen ? chosen : ROCTRACER_VERSION_MAJOR;
}

uint32_t roctracer_version_minor() { return ROCTRACER_VERSION_MINOR; }

const char* roctracer_error_string() { return "the stand-in refused"; }

// There is no end to the operations: beyond the last, each is "unknown".
const char* roctracer_op_string(uint32_t domain, uint32_t op, uint32_t) {
  return domain == ACTIVITY_DOMAIN_HIP_API ? hip_api_name(op) : nullptr;
}

roctracer_status_t roctracer_get_timestamp(roctracer_timestamp_t* timestamp) {
  *timestamp = 0;
  if (!sim::dial("timestamp_is_zero")) hsa_system_get_info(HSA_SYSTEM_INFO_TIMESTAMP, timestamp);
  return ROCTRACER_STATUS_SUCCESS;
}

roctracer_status_t roctracer_open_pool_expl(const roctracer_properties_t* properties,
                                            roctracer_pool_t** pool) {
  if (!pool || !properties->buffer_callback_fun || properties->alloc_fun) {
    sim::fail("a pool needs a handle and a callback, and here cannot have an allocator");
  }
  *pool = new Pool(properties->buffer_size,
                   [tool = *properties](std::vector<Entry>& entries) { deliver(tool, entries); });
  return ROCTRACER_STATUS_SUCCESS;
}

roctracer_status_t roctracer_enable_domain_callback(activity_domain_t domain,
                                                    activity_rtapi_callback_t callback, void* arg) {
  if (domain == ACTIVITY_DOMAIN_ROCTX) {
    roctx_subscription = new Subscription{callback, arg};
    return ROCTRACER_STATUS_SUCCESS;
  }
  if (domain != ACTIVITY_DOMAIN_HIP_API) return ROCTRACER_STATUS_ERROR_INVALID_DOMAIN_ID;
  return switch_to(subscription, new Subscription{callback, arg});
}

roctracer_status_t roctracer_disable_domain_callback(activity_domain_t domain) {
  if (domain == ACTIVITY_DOMAIN_ROCTX)
    return roctx_subscription = nullptr, ROCTRACER_STATUS_SUCCESS;
  if (domain != ACTIVITY_DOMAIN_HIP_API) return ROCTRACER_STATUS_ERROR_INVALID_DOMAIN_ID;
  return switch_to<Subscription>(subscription, nullptr);
}

roctracer_status_t roctracer_enable_domain_activity_expl(activity_domain_t domain,
                                                         roctracer_pool_t* pool) {
  if (domain != ACTIVITY_DOMAIN_HIP_OPS) return ROCTRACER_STATUS_ERROR_INVALID_DOMAIN_ID;
  if (!pool) return ROCTRACER_STATUS_ERROR_DEFAULT_POOL_UNDEFINED;
  return switch_to(enabled_pool, static_cast<Pool*>(pool));
}

roctracer_status_t roctracer_disable_domain_activity(activity_domain_t domain) {
  if (domain != ACTIVITY_DOMAIN_HIP_OPS) return ROCTRACER_STATUS_ERROR_INVALID_DOMAIN_ID;
  return switch_to<Pool>(enabled_pool, nullptr);
}

roctracer_status_t roctracer_flush_activity_expl(roctracer_pool_t* pool) {
  if (pool) static_cast<Pool*>(pool)->flush(/*waits_when_empty=*/false);
  return ROCTRACER_STATUS_SUCCESS;
}

roctracer_status_t roctracer_next_record(const activity_record_t* record,
                                         const activity_record_t** next) {
  *next = record + 1;
  return ROCTRACER_STATUS_SUCCESS;
}
