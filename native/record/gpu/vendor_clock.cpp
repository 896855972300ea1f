#include "record/gpu/vendor_clock.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "record/core/threads.h"

namespace marey {
namespace {

constexpr int64_t kToleranceNs = 500;
constexpr int64_t kWidestSampleNs = 50'000;
constexpr double kSlackNs = 60e9;
constexpr double kLargestDrift = 0.01;  // More than this is a clock that was set, or a suspend.
constexpr int64_t kLongestOnOneLineNs = 10'000'000;
constexpr size_t kMostLines = 256;

struct Sample {
  uint64_t value = 0;
  int64_t ns = 0;
  int64_t width_ns = INT64_MAX;
};

// Keeps the tightest of a few tries, because any one of them may be interrupted.
template <class Read>
Sample take_sample(Read read) {
  Sample best;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const int64_t before = clock_ns(CLOCK_MONOTONIC);
    const uint64_t value = read();
    const int64_t width = clock_ns(CLOCK_MONOTONIC) - before;
    if (width < best.width_ns) best = {value, before + width / 2, width};
  }
  return best;
}

}  // namespace

void ClockFit::add(uint64_t value, int64_t ns, int64_t uncertainty_ns) {
  if (value == 0 || (knows_rate_ && uncertainty_ns > kWidestSampleNs)) return;
  if (lines_.empty()) {
    lines_.push_back({value, ns, 1});
  } else if (value != last_.value) {
    const double slope = lines_.back().slope;
    if (std::abs(lines_.back().at(value) - ns) > kToleranceNs + uncertainty_ns) {
      const double measured =
          static_cast<double>(ns - last_.ns) / static_cast<int64_t>(value - last_.value);
      const bool has_jumped = knows_rate_ && std::abs(measured / slope - 1) > kLargestDrift;
      const auto elapsed = static_cast<uint64_t>((ns - last_.ns) / slope);
      lines_.push_back(has_jumped || measured <= 0 ? Line{value - elapsed, last_.ns, slope}
                                                   : Line{last_.value, last_.ns, measured});
      if (!knows_rate_ || lines_.size() > kMostLines) lines_.erase(lines_.begin());
    }
    knows_rate_ = true;
  }
  last_ = {value, ns, 0};
  const auto slack = static_cast<uint64_t>(kSlackNs / lines_.back().slope);
  lowest_ = std::min(lowest_, value > slack ? value - slack : 1);
}

void ClockFit::allow_until(int64_t now_ns) {
  if (lines_.empty()) return;
  const double ahead = (now_ns - last_.ns + kSlackNs) / lines_.back().slope;
  highest_ = last_.value + static_cast<uint64_t>(ahead);
}

const ClockFit::Line& ClockFit::line_for(uint64_t value) const {
  size_t index = lines_.size() - 1;
  while (index > 0 && lines_[index].value > value) --index;
  return lines_[index];
}

std::pair<int64_t, int64_t> ClockFit::to_ns(uint64_t start, uint64_t end) const {
  const Line& line = line_for(start);
  const int64_t start_ns = line.at(start), end_ns = line.at(end);
  if (end_ns - start_ns < kLongestOnOneLineNs) return {start_ns, end_ns};
  return {start_ns, std::max(start_ns, line_for(end).at(end))};
}

void VendorClock::restart(Read read, clockid_t system, bool may_use_counter) {
  {
    std::lock_guard lock(fork_safe_mutex());
    read_ = read;
    system_ = system;
    may_use_counter_ = may_use_counter;
    fits_ = {};
  }
  sample();
  usleep(1000);  // A rate takes two samples.
  sample();
}

void VendorClock::sample() {
  const auto read_counter = [] { return read_ticks(ClockKind::kCounter); };
  const Sample counter = take_sample(read_counter);
  const Sample vendor = take_sample([this] {
    uint64_t value = 0;
    return read_ != nullptr && read_(&value) == 0 ? value : 0;
  });
  const bool is_counter =
      may_use_counter_ && vendor.value >= counter.value && vendor.value <= read_counter();
  const Sample system = take_sample([this] { return clock_ns(system_); });

  std::lock_guard lock(fork_safe_mutex());
  if (!is_counter) fits_.vendor.add(vendor.value, vendor.ns, vendor.width_ns);
  if (may_use_counter_) fits_.counter.add(counter.value, counter.ns, counter.width_ns);
  fits_.system.add(system.value, system.ns, system.width_ns);
}

ClockFits VendorClock::fits() const {
  std::unique_lock lock(fork_safe_mutex());
  ClockFits copy = fits_;
  lock.unlock();
  const int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
  for (ClockFit* fit : {&copy.vendor, &copy.counter, &copy.system}) fit->allow_until(now_ns);
  return copy;
}

}  // namespace marey
