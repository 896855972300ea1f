// libmarey_hooks.so is what NVTX and rocprofiler-sdk load by path, into any process that inherits
// the environment. So it knows no Python, and does nothing until marey._native connects to it.
#pragma once

#include "common/source_api.h"

namespace marey {

struct Annotation {
  std::string_view name, domain;
  ValueTag payload_type;  // kNull, kInteger or kFloat.
  uint64_t payload;
};

enum class AnnotationKind { kMark, kPushed, kStarted };

struct HookSink {
  bool (*is_wanted)();
  Token (*begin)(const Annotation& annotation, AnnotationKind kind);
  void (*end)(const Token& token);
  void* configure_rocprofiler;
};

// A child's marey may not be its parent's, so any change above needs a new name here.
constexpr char kConnectHooks[] = "marey_connect_hooks_1";
using ConnectHooks = void (*)(const HookSink* sink);

inline std::atomic<const HookSink*> hook_sink{nullptr};

}  // namespace marey

#define MAREY_HOOK extern "C" __attribute__((visibility("default")))
