// Appends one thread's records to one capture. The common case takes no lock and makes no call.
#pragma once

#include "record/core/chunk_pool.h"
#include "record/core/clock.h"

namespace marey {

// An event's name. Its text is made only when a chunk first needs it.
struct Name {
  uint64_t key;  // A hash of the category and the text.
  Category (*describe)(const void* source, std::string& text);
  const void* source;
};

inline uint64_t mix(uint64_t left, uint64_t right) {
  const __uint128_t product =
      static_cast<__uint128_t>(left ^ 0x9e3779b97f4a7c15) * (right ^ 0xd6e8feb86659fd93);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Encoded fields. All but the essential ones are left out if they are too large for the chunks.
struct Fields {
  const char* data = nullptr;
  uint32_t size = 0;
  uint32_t essential_size = 0;

  // For the kinds of record that have a third word before their fields.
  Fields after_word(uint64_t word, std::string& storage) const {
    storage.assign(reinterpret_cast<const char*>(&word), sizeof word);
    if (size != 0) storage.append(data, size);
    return {storage.data(), size + 8, essential_size + 8};
  }
};

struct ThreadLabel {
  uint32_t serial = 0;
  uint32_t tid = 0;
  uint16_t flags = 0;
  std::string name;
};

class Writer {
 public:
  Writer(ChunkPool& pool, ChunkKind kind, const ThreadLabel* label);
  ~Writer() { pool_.retire(lease_); }

  ClockKind clock() const { return clock_; }
  uint64_t now() const { return read_ticks(clock_); }
  Counters& counters() { return pool_.counters; }

  // Writes a beginning or an instant. Returns false if it was dropped.
  __attribute__((always_inline)) bool event(RecordKind kind, const Name& name, uint32_t number,
                                            Fields fields, Moment& moment) {
    const uint64_t key = name.key | 1;  // 0 marks an empty slot.
    uint32_t slot = key >> 54;
    static_assert(kNameSlots == 1 << 10);
    if (__builtin_expect(keys_[slot] != key || !fits(fields), 0)) {
      slot = prepare(name, fields);
      if (slot == kNameSlots) return false;
    }
    put(kind, slot, number, moment.ticks(clock_), fields);
    lease_.events.store(lease_.events.load(std::memory_order_relaxed) + 1,
                        std::memory_order_relaxed);
    return true;
  }

  // Writes a record that has no name.
  __attribute__((always_inline)) void record(RecordKind kind, uint32_t number, uint64_t ticks,
                                             Fields fields = {}) {
    if (__builtin_expect(fits(fields), 1) || make_room(fields, 0))
      put(kind, 0, number, ticks, fields);
  }

  // The records that follow belong to this thread, which must outlive them.
  void switch_thread(const ThreadLabel* label);

 private:
  bool has_room(size_t size) const {
    return reinterpret_cast<uintptr_t>(lease_.cursor) + size <=
           reinterpret_cast<uintptr_t>(lease_.limit.load(std::memory_order_relaxed));
  }

  bool fits(Fields fields) const {
    return fields.size <= largest_part_ && has_room(sizeof(Record) + padded(fields.size));
  }

  __attribute__((always_inline)) void put(RecordKind kind, uint32_t slot, uint32_t number,
                                          uint64_t value, Fields fields) {
    const size_t size = sizeof(Record) + padded(fields.size);
    char* start = lease_.cursor;
    ChunkHeader* chunk = lease_.chunk;
    if (fields.size != 0) {
      std::memset(start + size - 8, 0, 8);
      std::memcpy(start + sizeof(Record), fields.data, fields.size);
    }
    *reinterpret_cast<Record*>(start) = {Record::make_head(kind, size, slot), number, value};
    lease_.cursor = start + size;
    __builtin_prefetch(start + 512, 1);  // Another core paged the chunk in.
    __atomic_store_n(&chunk->committed, start + size - reinterpret_cast<char*>(chunk),
                     __ATOMIC_RELEASE);
  }

  // Defines the name in a chunk with room for the event. Returns its slot, or kNameSlots.
  uint32_t prepare(const Name& name, Fields& fields);
  bool make_room(Fields& fields, size_t extra);
  void put_thread();

  Lease lease_;
  const ClockKind clock_;
  const uint32_t largest_part_;
  ChunkPool& pool_;
  const ChunkKind kind_;
  const ThreadLabel* label_;
  std::string text_;
  uint64_t keys_[kNameSlots] = {};  // The names that the current chunk defines.
};

// Cuts UTF-8 text to at most `limit` bytes, ending in an ellipsis. Returns whether it had to.
bool shorten(std::string& text, size_t start, size_t limit);

}  // namespace marey
