// How the HIP stand-in tells the two tracer stand-ins what happens.
#pragma once

#include "gpu.h"
#include "sdk_rest.h"

#include <rocprofiler-sdk/hip/runtime_api_id.h>
#include <roctracer/roctracer_hip.h>

namespace sim {

// The two tracers number calls differently, and lay out their arguments differently.
struct Call {
  hip_api_id_t roctracer_id;
  rocprofiler_hip_runtime_api_id_t sdk_id;
  hip_api_data_t* roctracer_data;
  rocprofiler_callback_tracing_hip_api_data_t* sdk_data;
};

struct Tracer {
  // Returns what to do when the call exits, if anything.
  virtual std::function<void()> enter(const Call& call) = 0;
  virtual void enqueue(Command& command) = 0;
};

using SetApiTable = Tracer*();

}  // namespace sim

extern "C" void sim_register_roctracer(sim::Tracer* tracer);
extern "C" sim::SetApiTable sim_set_api_table;
// Both number ROCTX's operations alike.
extern "C" void sim_roctx_for_roctracer(int operation, const char* message, uint64_t range);
extern "C" void sim_roctx_for_sdk(int operation, const char* message, uint64_t range);
