// A roctracer tool with the known deadlock: it looks for the last launch only once stop has begun.
#include <roctracer/roctracer_hip.h>

#include <atomic>
#include <thread>

namespace {

roctracer_pool_t* pool;
std::atomic<uint64_t> last_launch, awaited;

void on_call(uint32_t, uint32_t id, const void* data, void*) {
  if (id != HIP_API_ID_hipLaunchKernel) return;
  last_launch = static_cast<const hip_api_data_t*>(data)->correlation_id;
}

void on_buffer(const char* begin, const char* end, void*) {
  auto* record = reinterpret_cast<const roctracer_record_t*>(begin);
  for (; reinterpret_cast<const char*>(record) < end; roctracer_next_record(record, &record)) {
    if (record->correlation_id == awaited) awaited = 0;
  }
}

}  // namespace

extern "C" void start() {
  roctracer_properties_t properties{};
  properties.buffer_size = 1 << 18;
  properties.buffer_callback_fun = on_buffer;
  if (!pool) roctracer_open_pool_expl(&properties, &pool);
  roctracer_enable_domain_callback(ACTIVITY_DOMAIN_HIP_API, on_call, nullptr);
  roctracer_enable_domain_activity_expl(ACTIVITY_DOMAIN_HIP_OPS, pool);
}

extern "C" void stop() {
  awaited = last_launch.load();
  while (awaited) {
    roctracer_flush_activity_expl(pool);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  roctracer_disable_domain_callback(ACTIVITY_DOMAIN_HIP_API);
  roctracer_disable_domain_activity(ACTIVITY_DOMAIN_HIP_OPS);
}
