// The launches that the program has made, and which of them have yet to report. Launching threads
// and the vendor's callback thread keep it up all the time, with no lock, so a stop never waits
// for a record that has already gone by.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "common/source_api.h"

namespace marey {

constexpr uint64_t kDestroyedStream = 3;

// What is known of a launch when it is made.
struct LaunchFacts {
  uint64_t call;  // The correlation id of the call that the program made.
  uint64_t stream;
  uint64_t bytes;
  uint32_t captures, epoch;
  int32_t device;
  uint16_t role;
  uint16_t copy_kind;
};

class Launches {
 public:
  struct Awaited {
    uint32_t role;
    int32_t device;
    uint64_t stream;
    uint64_t unreported;  // How many have given no record at all.
  };

  void allocate();
  void add(uint64_t id, const LaunchFacts& facts);
  void expect_another(uint64_t id);
  void cancel(uint64_t id);
  void cancel_on_stream(uint64_t stream);
  // Its launches are still awaited, but on kDestroyedStream.
  void forget_stream(uint64_t stream);
  // Returns false if it was never seen, or long ago.
  bool find(uint64_t id, LaunchFacts& facts) const;
  // By these captures only. Returns whether any of them still awaits a record.
  bool keep_awaited_by(uint64_t id, uint32_t captures);
  void count_record(uint64_t id);

  // Launches from now on are not among those that `awaited` gives for the result.
  uint32_t mark() { return round_++; }
  // By role, device and stream. Those of `open_ended_role` are listed even once they have reported.
  std::vector<Awaited> awaited(uint32_t capture, uint32_t mark, uint32_t open_ended_role) const;
  void stop_awaiting(uint32_t capture, uint32_t mark);

 private:
  static constexpr size_t kWords = sizeof(LaunchFacts) / 8;
  static constexpr size_t kEntries = 1 << 17;
  static constexpr size_t kProbes = 4;
  static constexpr size_t kMostCaptures = 32, kMostRoles = 16;

  struct alignas(64) Entry {
    std::atomic<uint64_t> id;  // 0 while it is being filled.
    std::atomic<int32_t> pending;
    std::atomic<uint32_t> awaited_by;
    std::atomic<uint32_t> round;
    std::atomic<bool> is_stream_destroyed;
    std::atomic<uint64_t> words[kWords];

    LaunchFacts facts() const;
  };

  void count_evicted(const Entry& entry);
  Entry* entry_of(uint64_t id) const;
  template <class Visit>
  void for_each_awaited(Visit visit) const;

  Entry* entries_ = nullptr;
  std::atomic<uint32_t> round_{0};
  // Launches that never reported and had to make room, which `awaited` still has to count.
  std::atomic<uint64_t> evicted_[kMostCaptures][kMostRoles] = {};
};

}  // namespace marey
