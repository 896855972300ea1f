// Records on their way to a tool, which gets them on a thread of the tracer's.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "gpu.h"

namespace sim {

template <typename Record>
class Buffer {
 public:
  using Deliver = std::function<void(std::vector<Record>&)>;

  Buffer(size_t capacity, Deliver deliver) : capacity_(capacity), deliver_(deliver) {
    std::thread([this] { run(); }).detach();
  }

  void write(Record record, size_t size, bool fills_it) {
    std::lock_guard lock(mutex_);
    current_.push_back(std::move(record));
    used_ += size;
    if (!fills_it && used_ < capacity_) return;
    ++dial("buffers_self_drained");
    hand_over();
  }

  void flush(bool waits_when_empty) {
    ++dial("flushes");
    wait_while("flush_blocks");
    if (std::this_thread::get_id() == consumer_) fail("a buffer callback flushed, which deadlocks");
    std::unique_lock lock(mutex_);
    if (!current_.empty()) {
      hand_over();
    } else if (!waits_when_empty) {
      return;
    }
    changed_.wait(lock, [this, wanted = handed_over_] { return delivered_ >= wanted; });
  }

 private:
  void hand_over() {
    ++dial("buffers_in_flight");
    ++handed_over_;
    full_.emplace_back().swap(current_);
    used_ = 0;
    changed_.notify_all();
  }

  void run() {
    consumer_ = std::this_thread::get_id();
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return !full_.empty(); });
      std::vector<Record> records = std::move(full_.front());
      full_.pop_front();
      lock.unlock();
      pause_for(dial("delivery_delay_ns"));
      deliver_(records);
      dial("records_delivered") += records.size();
      --dial("buffers_in_flight");
      lock.lock();
      ++delivered_;
      changed_.notify_all();
    }
  }

  const size_t capacity_;
  const Deliver deliver_;
  std::atomic<std::thread::id> consumer_{};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Record> current_;
  std::deque<std::vector<Record>> full_;
  size_t used_ = 0;
  uint64_t handed_over_ = 0;
  uint64_t delivered_ = 0;
};

}  // namespace sim
