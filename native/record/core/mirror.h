// Copies a local recording file to a filesystem that is not safe to map.
#pragma once

#include "record/core/background_thread.h"
#include "record/core/chunk_pool.h"

namespace marey {

class Mirror {
 public:
  // Throws std::system_error.
  Mirror(ChunkPool& pool, const std::string& source, const std::string& destination);

  BackgroundThread thread;

  // Waits for a last full copy, for as long as it makes progress. Returns whether it is whole.
  bool flush();
  void close_in_child();

 private:
  struct Copied {
    uint64_t sequence = 0;
    uint32_t size = 0;
  };

  BackgroundThread::Clock::time_point step();
  bool copy_all();
  bool copy_chunk(uint64_t index, bool& is_final);

  ChunkPool& pool_;
  File source_;
  File destination_;
  std::set<uint64_t> watched_;
  std::vector<Copied> copied_;
  std::string buffer_;
  off_t destination_size_ = 0;
  bool warned_ = false;
  std::atomic<uint64_t> progress_{0};
  std::atomic<uint64_t> flushes_asked_{0};
  std::atomic<uint64_t> flushes_done_{0};
  std::atomic<bool> whole_{false};
};

}  // namespace marey
