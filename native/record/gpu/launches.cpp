#include "record/gpu/launches.h"

#include <sys/mman.h>

#include <map>
#include <tuple>

namespace marey {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

}  // namespace

void Launches::allocate() {
  if (entries_ != nullptr) return;
  void* zeros = mmap(nullptr, (kEntries + kProbes) * sizeof(Entry), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) throw std::bad_alloc();
  entries_ = static_cast<Entry*>(zeros);
}

LaunchFacts Launches::Entry::facts() const {
  uint64_t copy[kWords];
  for (size_t index = 0; index < kWords; ++index) {
    copy[index] = words[index].load(std::memory_order_acquire);
  }
  return load<LaunchFacts>(reinterpret_cast<const char*>(copy));
}

Launches::Entry* Launches::entry_of(uint64_t id) const {
  Entry* home = entries_ + id % kEntries;
  for (Entry* entry = home; entry < home + kProbes && id != 0; ++entry) {
    if (entry->id.load(std::memory_order_acquire) == id) return entry;
  }
  return nullptr;
}

void Launches::count_evicted(const Entry& entry) {
  if (entry.pending <= 0) return;
  for (uint32_t rest = entry.awaited_by; rest != 0; rest &= rest - 1) {
    ++evicted_[__builtin_ctz(rest)][entry.facts().role % kMostRoles];
  }
}

void Launches::add(uint64_t id, const LaunchFacts& facts) {
  Entry* home = entries_ + id % kEntries;
  Entry* entry = nullptr;
  // Ids rise, so an entry is normally a whole lap old. A slow launch still keeps its place.
  for (Entry* other = home; other < home + kProbes; ++other) {
    const uint64_t other_id = other->id.load(kRelaxed);
    const bool is_awaited = other->pending.load(kRelaxed) > 0 && other->awaited_by.load(kRelaxed);
    const bool is_recent = other_id != 0 && id - other_id + kProbes < 2 * kProbes;
    if (other_id == id || (!is_awaited && !is_recent)) {
      entry = other;
      break;
    }
  }
  if (entry == nullptr) count_evicted(*(entry = home));
  entry->id.store(0, kRelaxed);
  for (size_t index = 0; index < kWords; ++index) {
    const auto word = load<uint64_t>(reinterpret_cast<const char*>(&facts) + 8 * index);
    entry->words[index].store(word, std::memory_order_release);
  }
  entry->is_stream_destroyed.store(false, kRelaxed);
  entry->pending.store(1, kRelaxed);
  entry->round.store(round_.load(kRelaxed), kRelaxed);
  entry->awaited_by.store(facts.captures, kRelaxed);
  entry->id.store(id, std::memory_order_release);
}

void Launches::expect_another(uint64_t id) {
  if (Entry* entry = entry_of(id)) ++entry->pending;
}

void Launches::cancel(uint64_t id) {
  if (Entry* entry = entry_of(id)) entry->awaited_by = 0;
}

template <class Visit>
void Launches::for_each_awaited(Visit visit) const {
  for (size_t index = 0; entries_ != nullptr && index < kEntries + kProbes; ++index) {
    if (entries_[index].awaited_by.load(kRelaxed) != 0) visit(entries_[index]);
  }
}

void Launches::cancel_on_stream(uint64_t stream) {
  for_each_awaited([&](Entry& entry) {
    if (entry.facts().stream == stream && !entry.is_stream_destroyed) entry.awaited_by = 0;
  });
}

void Launches::forget_stream(uint64_t stream) {
  for_each_awaited([&](Entry& entry) {
    if (entry.facts().stream == stream) entry.is_stream_destroyed = true;
  });
}

bool Launches::find(uint64_t id, LaunchFacts& facts) const {
  const Entry* entry = entry_of(id);
  if (entry == nullptr) return false;
  facts = entry->facts();
  return entry->id.load(kRelaxed) == id;
}

bool Launches::keep_awaited_by(uint64_t id, uint32_t captures) {
  Entry* entry = entry_of(id);
  return entry != nullptr && entry->pending > 0 && (entry->awaited_by &= captures) != 0;
}

void Launches::count_record(uint64_t id) {
  Entry* entry = entry_of(id);
  // A vendor hands over one buffer at a time, so only a launching thread can race with this.
  if (entry != nullptr && entry->pending.load(kRelaxed) > 0) --entry->pending;
}

std::vector<Launches::Awaited> Launches::awaited(uint32_t capture, uint32_t mark,
                                                 uint32_t open_ended_role) const {
  std::map<std::tuple<uint32_t, int32_t, uint64_t>, uint64_t> groups;
  for_each_awaited([&](const Entry& entry) {
    if (!(entry.awaited_by & capture) || entry.round > mark) return;
    const LaunchFacts facts = entry.facts();
    const bool is_unreported = entry.pending > 0;
    if (is_unreported || facts.role == open_ended_role) {
      const uint64_t stream = entry.is_stream_destroyed ? kDestroyedStream : facts.stream;
      groups[{facts.role, facts.device, stream}] += is_unreported;
    }
  });
  for (uint32_t rest = capture; rest != 0; rest &= rest - 1) {
    for (uint32_t role = 0; role < kMostRoles; ++role) {
      const uint64_t count = evicted_[__builtin_ctz(rest)][role];
      if (count != 0) groups[{role, 0, kDestroyedStream}] += count;
    }
  }
  std::vector<Awaited> all;
  for (const auto& [key, unreported] : groups) {
    all.push_back({std::get<0>(key), std::get<1>(key), std::get<2>(key), unreported});
  }
  return all;
}

void Launches::stop_awaiting(uint32_t capture, uint32_t mark) {
  for_each_awaited([&](Entry& entry) {
    if (entry.round <= mark) entry.awaited_by &= ~capture;
  });
  for (uint32_t rest = capture; rest != 0; rest &= rest - 1) {
    for (auto& count : evicted_[__builtin_ctz(rest)]) count = 0;
  }
}

}  // namespace marey
