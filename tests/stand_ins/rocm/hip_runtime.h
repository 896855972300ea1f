// What the HIP stand-in's entry points share: start-up, tracing, streams and graphs.
#pragma once

#include "tracing.h"

struct ihipGraph {
  std::vector<sim::Command> nodes;
  hipStreamCaptureMode mode;
};

struct ihipStream_t {
  sim::Queue* queue;
  bool is_blocking = true;
  std::atomic<bool> is_destroyed{false};
  std::atomic<ihipGraph*> captured_into{nullptr};
};

struct ihipEvent_t {
  ihipGraph* captured_into = nullptr;
};

namespace sim {

extern thread_local int current_device;
extern thread_local hipError_t last_error;
extern thread_local hipStreamCaptureMode capture_mode;

void register_with_tools();
hipStream_t create_stream(int device, bool is_blocking);
std::vector<hipStream_t> live_streams();
hipStream_t resolve(hipStream_t handle);
Command planned(Work work);
void enqueue(hipStream_t stream, Command command);

class TracedCall {
 public:
  TracedCall(hip_api_id_t roctracer_id, rocprofiler_hip_runtime_api_id_t sdk_id);
  void enter();
  hipError_t exit(hipError_t result);

  union {  // It has no default constructor.
    hip_api_data_t roctracer_data;
  };
  rocprofiler_callback_tracing_hip_api_data_t sdk_data;

 private:
  Call call_;
  std::function<void()> sdk_exit_, roctracer_exit_;
};

}  // namespace sim

// AMD's INIT macro fills roctracer's arguments from parameters with the names that it expects.
#define TRACE_AS(name, sdk_name, ...)                                                 \
  sim::TracedCall call(HIP_API_ID_##name, ROCPROFILER_HIP_RUNTIME_API_ID_##sdk_name); \
  INIT_##name##_CB_ARGS_DATA(call.roctracer_data);                                    \
  call.sdk_data.args.sdk_name = {__VA_ARGS__};                                        \
  call.enter()

#define TRACE(name, ...) TRACE_AS(name, name, __VA_ARGS__)
