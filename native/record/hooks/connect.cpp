#include "record/hooks/hooks.h"

MAREY_HOOK void marey_connect_hooks_1(const marey::HookSink* sink) { marey::hook_sink = sink; }

MAREY_HOOK void* rocprofiler_configure(uint32_t version, const char* runtime, uint32_t priority,
                                       void* client) {
  const marey::HookSink* sink = marey::hook_sink;
  if (sink == nullptr) return nullptr;
  const auto configure =
      reinterpret_cast<decltype(&rocprofiler_configure)>(sink->configure_rocprofiler);
  return configure(version, runtime, priority, client);
}
