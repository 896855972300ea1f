// A profiler that is linked to CUPTI, and uses it in the order of XLA's, which is JAX's.
#include <cupti.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

namespace {

constexpr size_t kBufferSize = 1 << 16;

CUpti_SubscriberHandle subscriber;
std::atomic<int> launches, kernels;
std::atomic<bool> finalises_after_next_call;
decltype(&cuptiSubscribe) looked_up_subscribe;

void on_call(void*, CUpti_CallbackDomain, CUpti_CallbackId id, const void* payload) {
  if (static_cast<const CUpti_CallbackData*>(payload)->callbackSite != CUPTI_API_EXIT) return;
  launches += id == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000;
  if (finalises_after_next_call.exchange(false)) {
    cuptiUnsubscribe(subscriber);
    cuptiFinalize();
  }
}

void lend(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(malloc(*size = kBufferSize));
  *most_records = 0;
}

// A buffer that is not its own makes `free` abort.
void take_back(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t used) {
  for (CUpti_Activity* record = nullptr;
       cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    kernels += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  }
  free(buffer);
}

int subscribe() {
  const int status = looked_up_subscribe ? looked_up_subscribe(&subscriber, on_call, nullptr)
                                         : cuptiSubscribe(&subscriber, on_call, nullptr);
  if (status != CUPTI_SUCCESS) return status;
  return cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API);
}

}  // namespace

extern "C" {

// As profilers do that load CUPTI only when they need it.
void look_up_cupti(void* library) {
  looked_up_subscribe =
      reinterpret_cast<decltype(&cuptiSubscribe)>(dlsym(library, "cuptiSubscribe"));
}

int start() {
  launches = kernels = 0;
  if (const int status = subscribe()) return status;
  cuptiActivityRegisterCallbacks(lend, take_back);
  return cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

void stop() {
  cuptiUnsubscribe(subscriber);
  cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  cuptiFinalize();
}

// What Kineto does after its stop with TEARDOWN_CUPTI=1.
int tear_down_after_next_call() {
  finalises_after_next_call = true;
  return subscribe();
}

int launches_seen() { return launches; }
int kernels_seen() { return kernels; }

}  // extern "C"
