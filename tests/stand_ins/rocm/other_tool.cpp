// Somebody else's rocprofiler-sdk tool.
#include <rocprofiler-sdk/registration.h>

static bool is_initialised;

extern "C" bool other_tool_is_initialised() { return is_initialised; }

rocprofiler_tool_configure_result_t* rocprofiler_configure(uint32_t, const char*, uint32_t,
                                                           rocprofiler_client_id_t* client) {
  client->name = "other tool";
  auto initialise = [](rocprofiler_client_finalize_t, void*) {
    is_initialised = true;
    return 0;
  };
  static rocprofiler_tool_configure_result_t result{sizeof result, initialise, nullptr, nullptr};
  return &result;
}
