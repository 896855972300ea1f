// Raw ticks, and the readings that let a reader convert them.
#pragma once

#include <ctime>

#include "common/format.h"

namespace marey {

inline int64_t clock_ns(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec;
}

inline uint64_t read_ticks(ClockKind clock) {
  if (__builtin_expect(clock == ClockKind::kCounter, 1)) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
  }
  return clock_ns(CLOCK_MONOTONIC);
}

// One event's time. Captures with the same clock share one reading.
class Moment {
 public:
  Moment() = default;
  Moment(ClockKind clock, uint64_t ticks) : clock_(clock), ticks_(ticks) {}

  uint64_t ticks(ClockKind clock) {
    if (ticks_ == 0 || clock_ != clock) *this = {clock, read_ticks(clock)};
    return ticks_;
  }

 private:
  ClockKind clock_ = ClockKind::kCounter;
  uint64_t ticks_ = 0;
};

// Keeps the tightest of a few tries, because any one of them may be interrupted.
inline ClockPair read_clock_pair(ClockKind clock) {
  ClockPair best{};
  uint64_t best_width = UINT64_MAX;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const uint64_t before = read_ticks(clock);
    const int64_t early = clock_ns(CLOCK_MONOTONIC);
    const int64_t realtime = clock_ns(CLOCK_REALTIME);
    const int64_t late = clock_ns(CLOCK_MONOTONIC);
    const uint64_t width = read_ticks(clock) - before;
    if (width >= best_width) continue;
    best_width = width;
    const int64_t monotonic = early + (late - early) / 2;
    const bool counter = clock == ClockKind::kCounter;
    best = {counter ? before + width / 2 : static_cast<uint64_t>(monotonic), monotonic, realtime};
  }
  return best;
}

}  // namespace marey
