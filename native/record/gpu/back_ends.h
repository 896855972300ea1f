// Each vendor library's callbacks. `library` is a handle from dlopen, and is never closed.
// The `connect` functions come before each session. They throw std::runtime_error or
// std::bad_alloc. CUPTI's is in cupti_control.h.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "record/gpu/buffer_pool.h"
#include "record/gpu/cupti_abi.h"
#include "record/gpu/rocm_abi.h"
#include "record/gpu/tracer.h"

namespace marey {

template <class Function>
Function need_symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) throw std::runtime_error(std::string("it has no function ") + name);
  return reinterpret_cast<Function>(address);
}

// An exception must not cross a vendor's frames.
template <class Work>
void without_exceptions(Tracer& tracer, Work work) {
  try {
    work();
  } catch (const std::bad_alloc&) {
    tracer.count(&Counters::device_dropped, 1);
  }
}

namespace cupti {
inline BufferPool buffers;
inline std::atomic<bool> is_flush_forced{false};
void on_call(void* user, uint32_t domain, uint32_t id, const void* data);
void on_buffer_requested(uint8_t** buffer, size_t* size, size_t* most_records);
void on_buffer_completed(void*, uint32_t, uint8_t* buffer, size_t size, size_t valid_size);
}  // namespace cupti

namespace roctracer {
void* connect(void* library);  // Returns the pool.
void on_call(uint32_t domain, uint32_t id, const void* data, void* user);
void on_roctx(uint32_t domain, uint32_t id, const void* data, void* user);
}  // namespace roctracer

namespace roctx {
// `message` and `range` count only for the operations that have them.
void record(uint32_t operation, const char* message, uint64_t range);
}  // namespace roctx

namespace rocprofiler {
// What came of the sdk's one call to `configure`.
struct Registration {
  uint32_t version;
  uint64_t context;
  const char* path;     // Null until it has been set up.
  const char* failure;  // Or null.
  bool is_always_on;    // Its context has been started, and must not be stopped.
};
Registration registration();
// The sdk may find the hook library without being told to. It then intercepts every queue for good,
// so marey declines unless a capture wants the GPU.
inline std::atomic<bool> is_wanted{false};
ConfigureResult* configure(uint32_t version, const char*, uint32_t priority, ClientId* client);
void connect();
void disconnect();
}  // namespace rocprofiler

}  // namespace marey
