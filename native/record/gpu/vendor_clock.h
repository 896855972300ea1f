// Fits a vendor's timestamps to the monotonic clock. Which clock its records use is not certain,
// since another tool may have left a timestamp callback behind, so each likely one is followed.
#pragma once

#include <ctime>
#include <vector>

#include "record/core/clock.h"

namespace marey {

// Straight lines through samples. A line is kept for as long as it fits, so that a clock that only
// differs from ours by an offset keeps every duration to the nanosecond.
class ClockFit {
 public:
  void add(uint64_t value, int64_t ns, int64_t uncertainty_ns);
  // Whether the clock can have shown this since it was first sampled.
  bool is_plausible(uint64_t value) const { return value >= lowest_ && value <= highest_; }
  void allow_until(int64_t now_ns);
  std::pair<int64_t, int64_t> to_ns(uint64_t start, uint64_t end) const;

 private:
  struct Line {
    uint64_t value;
    int64_t ns;
    double slope;

    int64_t at(uint64_t other) const {
      return ns + static_cast<int64_t>(static_cast<int64_t>(other - value) * slope);
    }
  };

  const Line& line_for(uint64_t value) const;

  std::vector<Line> lines_;
  Line last_{};
  bool knows_rate_ = false;
  uint64_t lowest_ = UINT64_MAX, highest_ = 0;
};

struct ClockFits {
  ClockFit vendor, counter, system;
};

class VendorClock {
 public:
  using Read = int (*)(uint64_t*);

  // `system` is the clock that the vendor is known to use by default.
  void restart(Read read, clockid_t system, bool may_use_counter);
  void sample();
  ClockFits fits() const;

 private:
  Read read_ = nullptr;
  clockid_t system_ = CLOCK_REALTIME;
  bool may_use_counter_ = false;
  ClockFits fits_;
};

}  // namespace marey
