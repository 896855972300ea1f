// The clock that CUPTI stamps its records with: its own, or a client's callback.
#pragma once

#include <cupti_activity.h>

#include <cmath>

#include "gpu.h"

namespace simulated {

class RecordClock {
 public:
  void use(CUpti_TimestampCallbackFunc callback) {
    callback_ = callback;
    if (callback) first_ = latest_ = read_both();
  }

  // Like the GPU's own times, ours are put on a callback's clock by linear interpolation.
  void calibrate() {
    if (callback_) latest_ = read_both();
  }

  uint64_t stamp(int64_t time_ns) const {
    if (!callback_) return own_stamp(time_ns);
    const double rate = double(latest_.stamp - first_.stamp) / (latest_.ns - first_.ns);
    return latest_.stamp + std::llround((time_ns - latest_.ns) * rate);
  }

  // Whether the real cuptiGetTimestamp follows a callback is not documented.
  uint64_t now() const {
    const CUpti_TimestampCallbackFunc callback = callback_;
    return callback && variables.timestamp_follows_callback ? callback() : own_stamp(now_ns());
  }

 private:
  struct Reading {
    int64_t ns;
    uint64_t stamp;
  };

  uint64_t own_stamp(int64_t time_ns) const {
    const int64_t drift = (time_ns - loaded_ns_) * variables.clock_drift_ppm / 1'000'000;
    return time_ns + variables.clock_offset_ns + drift;
  }

  // The tightest of several tries, since this thread may lose the processor in any one.
  Reading read_both() const {
    Reading best{};
    for (int64_t tries = 0, tightest = INT64_MAX; tries < 8; ++tries) {
      const int64_t before = now_ns();
      const uint64_t stamp = callback_.load()();
      const int64_t width = now_ns() - before;
      if (width < tightest) tightest = width, best = {before + width / 2, stamp};
    }
    return best;
  }

  std::atomic<CUpti_TimestampCallbackFunc> callback_{nullptr};
  Reading first_{}, latest_{};
  const int64_t loaded_ns_ = now_ns();
};

}  // namespace simulated
