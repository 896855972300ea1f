#include <dlfcn.h>

#include "sdk.h"

namespace sim::sdk {
namespace {

rocprofiler_configure_func_t forced;
auto& tools = *new std::vector<rocprofiler_tool_configure_result_t>;

// As in AMD's parser, a list loses whatever follows its last colon.
std::vector<std::string> listed_libraries() {
  const char* variable = getenv("ROCP_TOOL_LIBRARIES");
  std::string rest = variable ? variable : "";
  if (!rest.empty() && rest.find(':') == rest.npos) return {rest};
  std::vector<std::string> paths;
  for (size_t colon; (colon = rest.find(':')) != rest.npos; rest.erase(0, colon + 1)) {
    if (colon) paths.push_back(rest.substr(0, colon));
  }
  return paths;
}

std::vector<rocprofiler_configure_func_t> find_tools() {
  std::vector<rocprofiler_configure_func_t> found;
  auto add = [&](auto* symbol) {
    auto configure = reinterpret_cast<rocprofiler_configure_func_t>(symbol);
    if (configure && !std::count(found.begin(), found.end(), configure)) found.push_back(configure);
  };
  add(forced);
  for (const std::string& path : listed_libraries()) {
    void* library = dlopen(path.c_str(), RTLD_LOCAL | RTLD_LAZY);
    if (!library) fail(std::string("a listed tool cannot be loaded: ") + dlerror());
    add(dlsym(library, "rocprofiler_configure"));
  }
  add(dlsym(RTLD_DEFAULT, "rocprofiler_configure"));
  return found;
}

void finalise() {
  finalisation = kUnderWay;
  for (Context* context : contexts) context->is_active = false;
  for (const auto& tool : tools) {
    if (tool.finalize) tool.finalize(tool.tool_data);
  }
  finalisation = kDone;
}

}  // namespace

std::atomic<Progress> initialisation, finalisation;

void initialise() {
  static std::once_flag once;
  std::call_once(once, [] {
    initialisation = kUnderWay;
    std::string text = std::to_string(SIM_SDK_MAJOR) + "." + std::to_string(SIM_SDK_MINOR) + ".0";
    uint32_t version = ROCPROFILER_SDK_COMPUTE_VERSION(SIM_SDK_MAJOR, SIM_SDK_MINOR, 0);
    uint32_t priority = 0;
    for (rocprofiler_configure_func_t configure : find_tools()) {
      rocprofiler_client_id_t client{sizeof client, nullptr, priority};
      auto* tool = configure(version, text.c_str(), priority++, &client);
      if (tool) tools.push_back(*tool);
    }
    for (const auto& tool : tools) {
      if (tool.initialize) tool.initialize([](rocprofiler_client_id_t) {}, tool.tool_data);
    }
    atexit(finalise);
    initialisation = kDone;
  });
}

}  // namespace sim::sdk

using namespace sim::sdk;

// It succeeds after HIP has started without the sdk, too, and then nothing is ever traced.
rocprofiler_status_t rocprofiler_force_configure(rocprofiler_configure_func_t configure) {
  if (initialisation != kNotBegun) {
    return SIM_SDK_MAJOR ? ROCPROFILER_STATUS_ERROR_CONFIGURATION_LOCKED : rocprofiler_status_t(15);
  }
  setenv("ROCPROFILER_REGISTER_FORCE_LOAD", "1", 1);
  forced = configure;
  initialise();
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_is_initialized(int* status) {
  *status = initialisation;
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_is_finalized(int* status) {
  *status = finalisation;
  return ROCPROFILER_STATUS_SUCCESS;
}

rocprofiler_status_t rocprofiler_get_version(uint32_t* major, uint32_t* minor, uint32_t* patch) {
  if (major) *major = SIM_SDK_MAJOR;
  if (minor) *minor = SIM_SDK_MINOR;
  if (patch) *patch = 0;
  return ROCPROFILER_STATUS_SUCCESS;
}
