// A separately compiled source, which writes counters from a thread that Python does not know.
#include <thread>

#include "common/source_api.h"

extern "C" void write_counters(const marey::SourceApi* api, int count) {
  std::thread([=] {
    for (int number = 0; number < count; ++number) api->counter("bytes", (1LL << 60) + number);
    api->counter("load", 0.25);
  }).join();
}
