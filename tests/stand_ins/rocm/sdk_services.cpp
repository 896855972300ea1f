// The functions with which a tool sets up rocprofiler-sdk and asks it things.

#include <utility>

#include "sdk.h"
#include "tracing.h"

std::vector<sim::sdk::Context*>& sim::sdk::contexts = *new std::vector<Context*>;

using namespace sim::sdk;

namespace {

constexpr uint64_t kFirstContext = 700, kFirstBuffer = 9000;
auto& buffers = *new std::vector<sim::Buffer<Record>*>;

template <typename Thing>
Thing* find(const std::vector<Thing*>& things, uint64_t index) {
  return index < things.size() ? things[index] : nullptr;
}

rocprofiler_status_t add_service(rocprofiler_context_id_t id,
                                 std::map<int, Service> Context::* list, int kind,
                                 Service service) {
  if (initialisation != kUnderWay) return ROCPROFILER_STATUS_ERROR_CONFIGURATION_LOCKED;
  Context* context = find(contexts, id.handle - kFirstContext);
  if (!context) return ROCPROFILER_STATUS_ERROR_CONTEXT_NOT_FOUND;
  // This lasts for good, whether or not the context is ever started.
  if (service.buffer && kind == ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH) {
    sim::dial("sdk_intercepts_queues") = 1;
  }
  bool is_new = (context->*list).emplace(kind, service).second;
  return is_new ? ROCPROFILER_STATUS_SUCCESS : ROCPROFILER_STATUS_ERROR_SERVICE_ALREADY_CONFIGURED;
}

rocprofiler_status_t set_active(rocprofiler_context_id_t id, bool is_active) {
  Context* context = find(contexts, id.handle - kFirstContext);
  if (!context) return ROCPROFILER_STATUS_ERROR_CONTEXT_NOT_FOUND;
  size_t services = context->buffers.size() + context->callbacks.size();
  bool costs_a_launch =
      services > context->callbacks.count(ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT);
  if (costs_a_launch && is_active && sim::dial("refuses_tracing")) {
    return ROCPROFILER_STATUS_ERROR_CONTEXT_CONFLICT;
  }
  if (SIM_SDK_MAJOR == 1 && SIM_SDK_MINOR >= 3 && costs_a_launch && initialisation == kDone) {
    sim::fail("from 1.3 on, starting or stopping a context under live queues can hang");
  }
  if (context->is_active.exchange(is_active) != is_active && costs_a_launch) {
    sim::dial("sdk_tracing_contexts") += is_active ? 1 : -1;
    if (is_active) sim::pause_for(sim::dial("start_delay_ns"));
  }
  return ROCPROFILER_STATUS_SUCCESS;
}

// The headers have no table of names, but the compiler spells out a template's argument.
template <rocprofiler_hip_runtime_api_id_t id>
const char* signature() {
  return __PRETTY_FUNCTION__;
}

template <size_t... ids>
std::vector<std::string>* name_calls(std::index_sequence<ids...>) {
  auto* names = new std::vector<std::string>;
  for (auto* spell : {signature<rocprofiler_hip_runtime_api_id_t(ids)>...}) {
    std::string text = spell();
    size_t start = text.rfind("API_ID_") + 7;
    names->push_back(text.substr(start, text.find(']', start) - start));
  }
  return names;
}

}  // namespace

rocprofiler_status_t rocprofiler_create_context(rocprofiler_context_id_t* id) {
  if (!SIM_SDK_MAJOR) sim::fail("a tool went on with an sdk whose records it would misread");
  if (id->handle) return ROCPROFILER_STATUS_ERROR_CONTEXT_ID_NOT_ZERO;
  if (initialisation != kUnderWay) return ROCPROFILER_STATUS_ERROR_CONFIGURATION_LOCKED;
  id->handle = kFirstContext + contexts.size();
  contexts.push_back(new Context{*id});
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_start_context(rocprofiler_context_id_t id) {
  if (finalisation != kNotBegun) return ROCPROFILER_STATUS_ERROR_CONFIGURATION_LOCKED;
  return set_active(id, true);
}

rocprofiler_status_t rocprofiler_stop_context(rocprofiler_context_id_t id) {
  return set_active(id, false);
}

rocprofiler_status_t rocprofiler_create_buffer(rocprofiler_context_id_t context, size_t size,
                                               size_t watermark, rocprofiler_buffer_policy_t,
                                               rocprofiler_buffer_tracing_cb_t callback, void* data,
                                               rocprofiler_buffer_id_t* id) {
  if (initialisation != kUnderWay) return ROCPROFILER_STATUS_ERROR_CONFIGURATION_LOCKED;
  id->handle = kFirstBuffer + buffers.size();
  auto deliver = [=, id = *id](std::vector<Record>& records) {
    std::vector<rocprofiler_record_header_t> headers(records.size());
    std::vector<rocprofiler_record_header_t*> pointers;
    for (size_t i = 0; i < records.size(); ++i) {
      headers[i].category = ROCPROFILER_BUFFER_CATEGORY_TRACING;
      headers[i].kind = records[i].kind;
      headers[i].payload = &records[i].dispatch;
      pointers.push_back(&headers[i]);
    }
    // The count of drops is a running total.
    callback(context, id, pointers.data(), pointers.size(), data, sim::dial("records_dropped"));
  };
  buffers.push_back(new sim::Buffer<Record>(std::min(size, watermark), deliver));
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_flush_buffer(rocprofiler_buffer_id_t id) {
  if (finalisation == kDone) return ROCPROFILER_STATUS_ERROR_FINALIZED;
  auto* buffer = find(buffers, id.handle - kFirstBuffer);
  if (!buffer) return ROCPROFILER_STATUS_ERROR_BUFFER_NOT_FOUND;
  buffer->flush(/*waits_when_empty=*/true);
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_configure_callback_tracing_service(
    rocprofiler_context_id_t context, rocprofiler_callback_tracing_kind_t kind,
    const rocprofiler_tracing_operation_t* operations, size_t count,
    rocprofiler_callback_tracing_cb_t callback, void* argument) {
  Service service{{operations, operations + count}, callback, argument, nullptr};
  return add_service(context, &Context::callbacks, kind, service);
}

rocprofiler_status_t rocprofiler_configure_buffer_tracing_service(
    rocprofiler_context_id_t context, rocprofiler_buffer_tracing_kind_t kind,
    const rocprofiler_tracing_operation_t* operations, size_t count, rocprofiler_buffer_id_t id) {
  auto* buffer = find(buffers, id.handle - kFirstBuffer);
  if (!buffer) return ROCPROFILER_STATUS_ERROR_BUFFER_NOT_FOUND;
  Service service{{operations, operations + count}, nullptr, nullptr, buffer};
  return add_service(context, &Context::buffers, kind, service);
}

rocprofiler_status_t rocprofiler_get_timestamp(rocprofiler_timestamp_t* timestamp) {
  *timestamp = sim::now();
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_query_available_agents(
    rocprofiler_agent_version_t version, rocprofiler_query_available_agents_cb_t callback,
    size_t agent_size, void* data) {
  if (version != ROCPROFILER_AGENT_INFO_VERSION_0) return ROCPROFILER_STATUS_ERROR_INVALID_ARGUMENT;
  if (agent_size > sizeof(rocprofiler_agent_v0_t)) return ROCPROFILER_STATUS_ERROR_INCOMPATIBLE_ABI;
  rocprofiler_agent_v0_t agents[sim::kSockets + sim::kDevices] = {};
  std::vector<const void*> pointers;
  for (auto& agent : agents) {
    int node = pointers.size();
    bool is_gpu = node >= sim::kSockets;
    agent.size = sizeof agent;
    agent.id = agent_of_node(node);
    agent.type = is_gpu ? ROCPROFILER_AGENT_TYPE_GPU : ROCPROFILER_AGENT_TYPE_CPU;
    agent.node_id = agent.logical_node_id = node;
    agent.logical_node_type_id = is_gpu ? node - sim::kSockets : node;
    agent.runtime_visibility = {1, 1, 1, 1};
    pointers.push_back(&agent);
  }
  return callback(version, pointers.data(), pointers.size(), data);
}

rocprofiler_status_t rocprofiler_query_callback_tracing_kind_operation_name(
    rocprofiler_callback_tracing_kind_t kind, rocprofiler_tracing_operation_t operation,
    const char** name, uint64_t* name_length) {
  static auto& names = *name_calls(std::make_index_sequence<ROCPROFILER_HIP_RUNTIME_API_ID_LAST>());
  if (kind != ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API) {
    return ROCPROFILER_STATUS_ERROR_KIND_NOT_FOUND;
  }
  bool exists = size_t(operation) < names.size();
  if (name) *name = exists ? names[operation].c_str() : nullptr;
  if (name_length) *name_length = exists ? names[operation].size() : 0;
  return exists ? ROCPROFILER_STATUS_SUCCESS : ROCPROFILER_STATUS_ERROR_OPERATION_NOT_FOUND;
}
