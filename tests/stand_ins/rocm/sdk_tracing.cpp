// What rocprofiler-sdk tells its tools. Who hears of an operation is settled when it begins.
#include <rocprofiler-sdk/marker/api_id.h>
#include <unistd.h>

#include <cstring>

#include "sdk.h"
#include "tracing.h"

namespace sim::sdk {
namespace {

// Fewer than the streams that tests use, so that streams share them.
constexpr int kHardwareQueues = 2;

std::atomic<uint64_t> last_correlation, last_dispatch;
thread_local uint64_t current_correlation;

class Audience {
 public:
  Audience(rocprofiler_callback_tracing_kind_t kind, int operation) {
    record_.thread_id = gettid();
    record_.correlation_id.internal = current_correlation;
    record_.kind = kind;
    record_.operation = operation;
    for (Context* context : contexts) {
      auto service = context->callbacks.find(kind);
      if (!context->is_active || service == context->callbacks.end()) continue;
      if (service->second.wants(operation)) members_.push_back({context->id, &service->second, {}});
    }
  }

  void tell(rocprofiler_callback_phase_t phase, void* payload) {
    record_.phase = phase;
    record_.payload = payload;
    for (auto& [context, service, user_data] : members_) {
      record_.context_id = context;
      service->callback(record_, &user_data, service->argument);
    }
  }

 private:
  rocprofiler_callback_tracing_record_t record_{};
  std::vector<std::tuple<rocprofiler_context_id_t, Service*, rocprofiler_user_data_t>> members_;
};

std::vector<Buffer<Record>*> buffers_for(rocprofiler_buffer_tracing_kind_t kind, int operation) {
  std::vector<Buffer<Record>*> found;
  for (Context* context : contexts) {
    auto service = context->buffers.find(kind);
    if (!context->is_active || service == context->buffers.end()) continue;
    if (service->second.wants(operation)) found.push_back(service->second.buffer);
  }
  return found;
}

// A kernel's symbol is announced once, when its first launch loads it.
uint64_t load_kernel(const std::string& name, int device, bool announces) {
  static std::mutex mutex;
  static auto& ids = *new std::map<std::pair<std::string, int>, uint64_t>;
  std::lock_guard lock(mutex);
  auto [entry, is_new] = ids.emplace(std::pair(name, device), ids.size() + 1);
  if (!is_new || !announces) return entry->second;

  uint64_t code_object[16];
  memset(code_object, 0xAB, sizeof code_object);
  code_object[0] = sizeof code_object;
  Audience(ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, ROCPROFILER_CODE_OBJECT_LOAD)
      .tell(ROCPROFILER_CALLBACK_PHASE_LOAD, code_object);

  std::string symbol = name + ".kd";
  rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t data{};
  data.size = sizeof data;
  data.kernel_id = entry->second;
  data.kernel_name = symbol.c_str();
  Audience(ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT,
           ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER)
      .tell(ROCPROFILER_CALLBACK_PHASE_LOAD, &data);
  explicit_bzero(symbol.data(), symbol.size());
  return entry->second;
}

template <typename Payload, typename Operation>
void begin_record(Payload& record, rocprofiler_buffer_tracing_kind_t kind, Operation operation) {
  record.size = sizeof record;
  record.kind = kind;
  record.operation = operation;
  record.correlation_id.internal = current_correlation;
  record.thread_id = gettid();
}

void dispatch(Command& command, const std::string& name) {
  const auto &grid = command.grid, &block = command.block;
  SdkDispatchData data{sizeof data};
  rocprofiler_kernel_dispatch_info_t& info = data.dispatch_info;
  info.size = offsetof(rocprofiler_kernel_dispatch_info_t, reserved_padding);
  info.agent_id = agent_of_node(kSockets + command.device);
  info.queue_id = {
      uint64_t(1 + command.device * kHardwareQueues + command.queue % kHardwareQueues)};
  info.kernel_id = load_kernel(name, command.device, !command.plan.nameless);
  info.dispatch_id = ++last_dispatch;
  info.group_segment_size = command.shared_bytes;
  info.workgroup_size = {block[0], block[1], block[2]};
  info.grid_size = {grid[0] * block[0], grid[1] * block[1], grid[2] * block[2]};

  Audience enqueued(ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH,
                    ROCPROFILER_KERNEL_DISPATCH_ENQUEUE);
  enqueued.tell(ROCPROFILER_CALLBACK_PHASE_ENTER, &data);
  enqueued.tell(ROCPROFILER_CALLBACK_PHASE_EXIT, &data);

  Record record{ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH};
  begin_record(record.dispatch, record.kind, ROCPROFILER_KERNEL_DISPATCH_COMPLETE);
  record.dispatch.dispatch_info = info;
  Audience completed(ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH, record.dispatch.operation);
  auto buffers = buffers_for(record.kind, record.dispatch.operation);
  command.on_signal = [=](const Command& done) mutable {
    data.start_timestamp = record.dispatch.start_timestamp = done.start;
    data.end_timestamp = record.dispatch.end_timestamp = done.end;
    completed.tell(ROCPROFILER_CALLBACK_PHASE_NONE, &data);
    for (auto* buffer : buffers)
      buffer->write(record, sizeof record.dispatch, done.plan.fills_buffer);
  };
}

void copy(Command& command, rocprofiler_memory_copy_operation_t direction) {
  SdkCopyData data{sizeof data, 0, 0, agent_of_node(kSockets + command.device), agent_of_node(1)};
  if (direction == ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST) {
    std::swap(data.dst_agent_id, data.src_agent_id);
  }
  data.bytes = command.bytes;
  Audience audience(ROCPROFILER_CALLBACK_TRACING_MEMORY_COPY, direction);
  audience.tell(ROCPROFILER_CALLBACK_PHASE_ENTER, &data);

  Record record{ROCPROFILER_BUFFER_TRACING_MEMORY_COPY};
  record.copy = {};
  begin_record(record.copy, record.kind, direction);
  record.copy.dst_agent_id = data.dst_agent_id;
  record.copy.src_agent_id = data.src_agent_id;
  record.copy.bytes = data.bytes;
  auto buffers = buffers_for(record.kind, direction);
  command.on_signal = [=](const Command& done) mutable {
    data.start_timestamp = record.copy.start_timestamp = done.start;
    data.end_timestamp = record.copy.end_timestamp = done.end;
    audience.tell(ROCPROFILER_CALLBACK_PHASE_EXIT, &data);
    for (auto* buffer : buffers) buffer->write(record, sizeof record.copy, done.plan.fills_buffer);
  };
}

void invent_record() {
  Record record{rocprofiler_buffer_tracing_kind_t(ROCPROFILER_BUFFER_TRACING_LAST + 9)};
  begin_record(record.dispatch, record.kind, ROCPROFILER_KERNEL_DISPATCH_NONE);
  auto buffers =
      buffers_for(ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH, ROCPROFILER_KERNEL_DISPATCH_COMPLETE);
  for (auto* buffer : buffers) buffer->write(record, sizeof record.dispatch, false);
}

struct Sdk : Tracer {
  std::function<void()> enter(const Call& call) override {
    current_correlation = ++last_correlation;
    Audience audience(ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, call.sdk_id);
    audience.tell(ROCPROFILER_CALLBACK_PHASE_ENTER, call.sdk_data);
    return [audience, call]() mutable {
      audience.tell(ROCPROFILER_CALLBACK_PHASE_EXIT, call.sdk_data);
      current_correlation = 0;
    };
  }

  // HIP fills, and copies within a device, with kernels of its own.
  void enqueue(Command& command) override {
    const bool is_copy = command.work == Work::kToDevice || command.work == Work::kToHost;
    if (is_copy && dial("copies_with_kernels")) return dispatch(command, "__amd_rocclr_copyBuffer");
    switch (command.work) {
      case Work::kKernel:
        return dispatch(command, command.name);
      case Work::kFill:
        return dispatch(command, "__amd_rocclr_fillBufferAligned");
      case Work::kWithinDevice:
        return dispatch(command, "__amd_rocclr_copyBuffer");
      case Work::kToDevice:
        return copy(command, ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE);
      case Work::kToHost:
        return copy(command, ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST);
      case Work::kUnheardOf:
        return invent_record();
      case Work::kBarrier:
        return;
    }
  }
};

}  // namespace
}  // namespace sim::sdk

void sim_roctx_for_sdk(int operation, const char* message, uint64_t range) {
  rocprofiler_callback_tracing_marker_api_data_t data{sizeof data};
  data.args.roctxMarkA.message = message;
  if (operation == ROCPROFILER_MARKER_CORE_API_ID_roctxRangeStop)
    data.args.roctxRangeStop.id = range;
  sim::sdk::Audience audience(ROCPROFILER_CALLBACK_TRACING_MARKER_CORE_API, operation);
  audience.tell(ROCPROFILER_CALLBACK_PHASE_ENTER, &data);
  data.retval.roctx_range_id_t_retval = range;
  audience.tell(ROCPROFILER_CALLBACK_PHASE_EXIT, &data);
}

sim::Tracer* sim_set_api_table() {
  static sim::sdk::Sdk tracer;
  sim::sdk::initialise();
  return &tracer;
}
