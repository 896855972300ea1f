#pragma once

#include <cstdint>
#include <set>

namespace marey {

// The extra lanes of a thread or a stream.
class Lanes {
 public:
  // Gives a lane that is free from `start_ns`. With `prefer_new`, old ones are reused only once
  // there are many.
  int32_t take(int64_t start_ns, bool prefer_new) {
    const bool can_reuse = !free_.empty() && free_.begin()->first <= start_ns;
    if (!can_reuse || (prefer_new && count_ < kLanesBeforeReuse)) return ++count_;
    return free_.extract(free_.begin()).value().second;
  }
  void give_back(int32_t lane, int64_t free_from_ns) { free_.emplace(free_from_ns, lane); }
  // Takes this very lane again, if nobody has had it since it was given back at `free_from_ns`.
  bool take_again(int32_t lane, int64_t free_from_ns) { return free_.erase({free_from_ns, lane}); }

 private:
  static constexpr int32_t kLanesBeforeReuse = 64;

  std::set<std::pair<int64_t, int32_t>> free_;
  int32_t count_ = 0;
};

}  // namespace marey
