#include "hip_runtime.h"

#include <dlfcn.h>
#include <hsa/hsa.h>

#include <cstring>
#include <mutex>
#include <utility>

namespace sim {
namespace {

std::atomic<Tracer*> roctracer, sdk;
std::mutex streams_mutex;
auto& streams = *new std::vector<hipStream_t>;
hipStream_t null_streams[kDevices];
thread_local Plan next_plan;

bool is_set(const char* variable) {
  const char* value = getenv(variable);
  return value && *value;
}

// rocprofiler-register's job. It loads the sdk only if some tool wants it, and then must succeed.
SetApiTable* find_sdk() {
  const char* const path_variable = "ROCPROFILER_REGISTER_LIBRARY";
  if (!dlsym(RTLD_DEFAULT, "rocprofiler_configure") && !is_set("ROCP_TOOL_LIBRARIES") &&
      !is_set("ROCPROFILER_REGISTER_FORCE_LOAD") && !is_set(path_variable)) {
    return nullptr;
  }
  const char* name = is_set(path_variable) ? getenv(path_variable) : "librocprofiler-sdk.so";
  void* library = dlopen(name, RTLD_GLOBAL | RTLD_LAZY);
  if (!library) fail("a tool asked for rocprofiler-sdk, which cannot be loaded");
  return reinterpret_cast<SetApiTable*>(dlsym(library, "sim_set_api_table"));
}

// It understands only lists of single digits, such as "1,0".
int physical_gpu(int ordinal) {
  return is_set("HIP_VISIBLE_DEVICES") ? getenv("HIP_VISIBLE_DEVICES")[2 * ordinal] - '0' : ordinal;
}

void register_runtime_table() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (SetApiTable* set_api_table = find_sdk()) sdk = set_api_table();
  });
}

void initialise() {
  static std::once_flag once;
  register_runtime_table();
  std::call_once(once, [] {
    hsa_init();
    for (int device = 0; device < kDevices; ++device) {
      null_streams[device] = create_stream(device, true);
    }
  });
}

}  // namespace

thread_local int current_device;
thread_local hipError_t last_error;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

void register_with_tools() {
  if (SetApiTable* set_api_table = find_sdk()) set_api_table();
}

hipStream_t create_stream(int device, bool is_blocking) {
  std::lock_guard lock(streams_mutex);
  return streams.emplace_back(new ihipStream_t{create_queue(device), is_blocking});
}

std::vector<hipStream_t> live_streams() {
  std::lock_guard lock(streams_mutex);
  std::vector<hipStream_t> live;
  for (hipStream_t stream : streams) {
    if (!stream->is_destroyed) live.push_back(stream);
  }
  return live;
}

hipStream_t resolve(hipStream_t handle) {
  if (!handle || handle == hipStreamLegacy) return null_streams[current_device];
  if (handle == hipStreamPerThread) {
    thread_local hipStream_t own = create_stream(current_device, true);
    return own;
  }
  for (hipStream_t stream : live_streams()) {
    if (stream == handle) return stream;
  }
  fail("a stream that is destroyed or never existed was used, and HIP 7 does not check");
}

Command planned(Work work) {
  Plan plan = std::exchange(next_plan, Plan{});
  return {plan.unheard_of ? Work::kUnheardOf : work, plan};
}

void enqueue(hipStream_t stream, Command command) {
  if (ihipGraph* graph = stream->captured_into) {
    command.in_graph = true;
    if (command.work != Work::kBarrier) graph->nodes.push_back(command);
    return;
  }
  if (command.plan.after_barrier) enqueue(stream, {Work::kBarrier});
  command.device = physical_gpu(stream->queue->device);
  command.queue = stream->queue->index;
  // As roctracer loses those of graphs in ROCm 7.2.0 and 7.2.1.
  const bool is_lost = command.in_graph ? dial("loses_graph_work") != 0
                                        : dial("kernels_to_lose") > 0 && dial("kernels_to_lose")--;
  for (Tracer* tracer : {roctracer.load(), sdk.load()}) {
    if (tracer && !is_lost) tracer->enqueue(command);
  }
  submit(*stream->queue, std::move(command));
}

TracedCall::TracedCall(hip_api_id_t roctracer_id, rocprofiler_hip_runtime_api_id_t sdk_id)
    : call_{roctracer_id, sdk_id, &roctracer_data, &sdk_data} {
  // Whatever HIP does not fill in is whatever was on the stack.
  memset(static_cast<void*>(&roctracer_data), 0xAB, sizeof roctracer_data);
  memset(static_cast<void*>(&sdk_data), 0xAB, sizeof sdk_data);
  sdk_data.size = sizeof sdk_data;
}

// The sdk wraps HIP's function from outside, so it sees the first call before HSA is up.
void TracedCall::enter() {
  register_runtime_table();
  if (Tracer* tracer = sdk) sdk_exit_ = tracer->enter(call_);
  initialise();
  if (Tracer* tracer = roctracer) roctracer_exit_ = tracer->enter(call_);
}

hipError_t TracedCall::exit(hipError_t result) {
  // From HIP 7 on, an error stays until it is read.
  if (result != hipSuccess || SIM_HIP_VERSION < 70000000) last_error = result;
  if (roctracer_exit_) roctracer_exit_();
  sdk_data.retval.hipError_t_retval = result;
  if (sdk_exit_) sdk_exit_();
  return result;
}

extern "C" void sim_plan(const Plan* plan) { next_plan = *plan; }
extern "C" void sim_register_roctracer(Tracer* tracer) { roctracer = tracer; }

}  // namespace sim
