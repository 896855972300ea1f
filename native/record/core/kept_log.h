// What must outlive the ring: notes, and the halves of events whose other half is not overwritten.
// It is held in memory and logged to chunks that the ring never takes.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "common/format.h"

namespace marey {

class KeptLog {
 public:
  struct Overwritten {
    uint64_t events = 0;
    uint64_t until_ticks = 0;
    uint64_t ends_lost = 0;
  };

  explicit KeptLog(size_t chunk_size) : chunk_size_(chunk_size) {}

  // Replaces any note with this key. Returns false if notes would exceed `budget` bytes.
  bool set_note(const std::string& key, std::string_view text, size_t budget);

  // Takes the unpaired beginnings and ends out of a chunk that is about to be overwritten.
  Overwritten rescue(uint64_t sequence, std::string_view body, size_t budget);

  // Writes what is new, and compacts the log once most of it is outdated. `open` gives an empty
  // chunk or null. Returns false if it needs more chunks.
  bool flush(const std::function<ChunkHeader*()>& open,
             const std::function<void(ChunkHeader*)>& discard, bool may_compact);

  // With this many at hand, a flush is unlikely to leave the file without part of the log.
  size_t spare_chunks_wanted() const { return largest_write_ * 9 / 8 / chunk_size_ + 1; }

  // Starts the log again from what is in memory.
  void rewrite();

 private:
  bool carry(uint64_t key, bool is_end, std::string entry, size_t budget);

  size_t chunk_size_;
  std::map<std::string, std::vector<std::string>> notes_;
  uint32_t note_serial_ = 0;
  size_t note_bytes_ = 0;
  std::unordered_map<uint64_t, std::string> carried_;
  size_t carried_bytes_ = 0;
  std::unordered_set<uint64_t> abandoned_;  // Beginnings that found no room, whose ends need none.

  std::deque<std::string> backlog_;
  std::vector<ChunkHeader*> chunks_;
  std::vector<ChunkHeader*> superseded_;
  size_t tail_ = 0;
  size_t logged_bytes_ = 0;
  size_t largest_write_ = 0;
};

}  // namespace marey
