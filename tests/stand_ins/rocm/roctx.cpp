// ROCTX's two libraries: libroctx64 tells roctracer, and with SIM_FOR_SDK this one tells the sdk.
#include <atomic>

#include "tracing.h"

#include <roctracer/roctracer_roctx.h>

namespace {

std::atomic<roctx_range_id_t> last_range{40};

void tell(int operation, const char* message, roctx_range_id_t range) {
#ifdef SIM_FOR_SDK
  sim_roctx_for_sdk(operation, message, range);
#else
  sim_roctx_for_roctracer(operation, message, range);
#endif
}

}  // namespace

extern "C" {

void roctxMarkA(const char* message) { tell(ROCTX_API_ID_roctxMarkA, message, 0); }
int roctxRangePushA(const char* message) {
  return tell(ROCTX_API_ID_roctxRangePushA, message, 0), 0;
}
int roctxRangePop() { return tell(ROCTX_API_ID_roctxRangePop, nullptr, 0), 0; }
void roctxRangeStop(roctx_range_id_t range) { tell(ROCTX_API_ID_roctxRangeStop, nullptr, range); }

roctx_range_id_t roctxRangeStartA(const char* message) {
  const roctx_range_id_t range = ++last_range;
  tell(ROCTX_API_ID_roctxRangeStartA, message, range);
  return range;
}

}  // extern "C"
