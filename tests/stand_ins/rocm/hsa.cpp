#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <cstdlib>

#include "gpu.h"

namespace {

constexpr uint64_t kFirstAgent = 0x7a00;
std::atomic<bool> is_up;

template <typename Value>
hsa_status_t answer(void* where, Value value) {
  *static_cast<Value*>(where) = value;
  return HSA_STATUS_SUCCESS;
}

}  // namespace

hsa_status_t hsa_init() {
  if (!sim::dial("may_initialise") && !getenv("SIM_ANYONE_MAY_INITIALISE")) {
    sim::fail("the runtime was initialised, and not by the program");
  }
  is_up = true;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* value) {
  if (!is_up) return HSA_STATUS_ERROR_NOT_INITIALIZED;
  switch (attribute) {
    case HSA_SYSTEM_INFO_VERSION_MAJOR:
    case HSA_SYSTEM_INFO_VERSION_MINOR:
      return answer<uint16_t>(value, 1);
    case HSA_SYSTEM_INFO_TIMESTAMP:
      return answer<uint64_t>(value, sim::now());
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY:
      return answer<uint64_t>(value, 1'000'000'000);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void*), void* data) {
  if (!is_up) return HSA_STATUS_ERROR_NOT_INITIALIZED;
  for (int node = 0; node < sim::kSockets + sim::kDevices; ++node) {
    if (hsa_status_t status = callback({kFirstAgent + node}, data)) return status;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* value) {
  if (!is_up) return HSA_STATUS_ERROR_NOT_INITIALIZED;
  uint64_t node = agent.handle - kFirstAgent;
  if (node >= sim::kSockets + sim::kDevices) return HSA_STATUS_ERROR_INVALID_AGENT;
  switch (static_cast<int>(attribute)) {
    case HSA_AGENT_INFO_DEVICE:
      return answer(value, node < sim::kSockets ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NODE:
    case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID:
      return answer<uint32_t>(value, node);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}
