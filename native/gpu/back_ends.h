// Each vendor library's callbacks. `library` is a handle from dlopen, and is never closed.
// The `connect` functions come before each session. They throw std::runtime_error or
// std::bad_alloc.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "gpu/buffer_pool.h"
#include "gpu/cupti_abi.h"
#include "gpu/rocm_abi.h"
#include "gpu/tracer.h"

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
// The timestamp callback cannot be removed. Without this it gives what CUPTI would have used.
inline std::atomic<bool> gives_ticks{false};
void connect(void* library, uint32_t version);
void on_call(void* user, uint32_t domain, uint32_t id, const void* data);
void on_buffer_requested(uint8_t** buffer, size_t* size, size_t* most_records);
void on_buffer_completed(void*, uint32_t, uint8_t* buffer, size_t size, size_t valid_size);
uint64_t on_timestamp();
}  // namespace cupti

namespace roctracer {
void* connect(void* library);  // Returns the pool.
void on_call(uint32_t domain, uint32_t id, const void* data, void* user);
}  // namespace roctracer

namespace rocprofiler {
// What came of the sdk's one call to `configure`.
struct Registration {
  uint32_t version;
  uint64_t context;
  const char* path;     // Null until it has been set up.
  const char* failure;  // Or null.
};
Registration registration();
ConfigureResult* configure(uint32_t version, const char*, uint32_t priority, ClientId* client);
void connect();
}  // namespace rocprofiler

}  // namespace marey
