// An API call, with the callbacks that CUPTI makes around it.
#pragma once

#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>

#include "gpu.h"

namespace simulated {

struct CallingThread {
  uint32_t device = 0, runtime_correlation = 0, correlation = 0;
  const char* symbol = nullptr;
};
inline thread_local CallingThread calling_thread;

template <typename Body>
int traced(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* parameters, Body body) {
  CallingThread& thread = calling_thread;
  const bool shares_number = thread.runtime_correlation && !variables.numbers_nested_calls_apart;
  thread.correlation = shares_number ? thread.runtime_correlation : variables.next_correlation++;
  const bool is_runtime = domain == CUPTI_CB_DOMAIN_RUNTIME_API;
  if (is_runtime) thread.runtime_correlation = thread.correlation;

  uint64_t correlation_data = 0;
  int result = 0;
  CUpti_CallbackData data{};
  data.functionParams = parameters;
  data.symbolName = thread.symbol;
  data.contextUid = context_id(thread.device);
  data.context = reinterpret_cast<CUcontext>(uintptr_t{data.contextUid} << 20);
  data.correlationData = &correlation_data;
  data.correlationId = thread.correlation;

  data.callbackSite = CUPTI_API_ENTER;
  if (Tracer* hooked = tracer) hooked->call_back(domain, id, data);
  result = body();
  data.callbackSite = CUPTI_API_EXIT;
  data.functionReturnValue = &result;
  if (Tracer* hooked = tracer) hooked->call_back(domain, id, data);

  if (is_runtime) thread.runtime_correlation = 0;
  return result;
}

template <typename Parameters, typename Body>
int driver_call(CUpti_driver_api_trace_cbid id, const Parameters& parameters, Body body) {
  return traced(CUPTI_CB_DOMAIN_DRIVER_API, id, &parameters, body);
}

template <typename Parameters, typename Body>
int runtime_call(CUpti_runtime_api_trace_cbid id, const Parameters& parameters, Body body) {
  return traced(CUPTI_CB_DOMAIN_RUNTIME_API, id, &parameters, body);
}

// The name is that of the callback, and of its struct of parameters, whose fields follow the body.
#define DRIVER_CALL(name, body, ...) \
  driver_call(CUPTI_DRIVER_TRACE_CBID_##name, name##_params{__VA_ARGS__}, [&] { return body; })
#define RUNTIME_CALL(name, body, ...) \
  runtime_call(CUPTI_RUNTIME_TRACE_CBID_##name, name##_params{__VA_ARGS__}, [&] { return body; })

}  // namespace simulated
