// Keeps the program from capturing or destroying a stream while marey synchronises it.
#pragma once

#include <unistd.h>

#include <atomic>

#include "record/core/clock.h"

namespace marey {

class SyncGate {
 public:
  // How many streams have been destroyed. A handle that was read before it changed may be stale.
  uint32_t destroyed() const { return destroyed_; }

  bool enter(uint64_t stream, uint32_t destroyed_before) {
    uint64_t none = kNone;
    if (!stream_.compare_exchange_strong(none, stream)) return false;
    const bool is_fresh = destroyed_ == destroyed_before;
    if (!is_fresh) leave();
    return is_fresh;
  }
  void leave() { stream_ = kNone; }

  // A synchronise looks for captures as it starts, so one that hangs need not hold the program up.
  void wait_to_capture() const {
    wait_while([this] { return stream_ != kNone; }, 200);
  }

  void wait_to_destroy(uint64_t stream) {
    ++destroyed_;
    wait_while([&] { return stream_ == stream; }, 10'000);
  }

 private:
  static constexpr uint64_t kNone = UINT64_MAX;

  template <class Condition>
  static void wait_while(Condition holds, int64_t most_ms) {
    const int64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + most_ms * 1'000'000;
    while (holds() && clock_ns(CLOCK_MONOTONIC) < deadline_ns) usleep(100);
  }

  std::atomic<uint64_t> stream_{kNone};
  std::atomic<uint32_t> destroyed_{0};
};

}  // namespace marey
