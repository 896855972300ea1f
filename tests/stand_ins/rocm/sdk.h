// What the parts of the rocprofiler-sdk stand-in share.
#pragma once

#include <algorithm>
#include <map>

#include "buffer.h"
#include "sdk_rest.h"

namespace sim::sdk {

struct Record {
  rocprofiler_buffer_tracing_kind_t kind;
  union {
    rocprofiler_buffer_tracing_kernel_dispatch_record_t dispatch;
    SdkCopyRecord copy;
  };
};

struct Service {
  std::vector<rocprofiler_tracing_operation_t> operations;  // none means all
  rocprofiler_callback_tracing_cb_t callback;
  void* argument;
  Buffer<Record>* buffer;

  bool wants(int operation) const {
    return operations.empty() || std::count(operations.begin(), operations.end(), operation);
  }
};

struct Context {
  rocprofiler_context_id_t id;
  std::map<int, Service> callbacks, buffers;
  std::atomic<bool> is_active{false};
};

// Contexts and their services change only while tools initialise.
extern std::vector<Context*>& contexts;

enum Progress { kUnderWay = -1, kNotBegun = 0, kDone = 1 };
extern std::atomic<Progress> initialisation, finalisation;

void initialise();
inline rocprofiler_agent_id_t agent_of_node(int node) { return {0x5100u + node}; }

}  // namespace sim::sdk
