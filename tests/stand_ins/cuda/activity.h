// CUPTI's buffers. A record takes its place at launch, and is complete once its work is over.
// Buffers go back on CUPTI's own thread, under its own lock, newest first, to whichever client
// registered its callbacks last.
#pragma once

#include <cupti_activity.h>

#include <algorithm>
#include <bitset>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "record_clock.h"
#include "records.h"

namespace simulated {

class Activity {
 public:
  explicit Activity(uint32_t version) : version_(version) {
    std::thread([this] { deliver_forever(); }).detach();
  }

  void register_callbacks(CUpti_BuffersCallbackRequestFunc request,
                          CUpti_BuffersCallbackCompleteFunc complete) {
    std::lock_guard lock(mutex_);
    request_ = request;
    complete_ = complete;
  }

  void register_clock(CUpti_TimestampCallbackFunc callback) {
    std::lock_guard lock(mutex_);
    if (enabled_.any()) misuse("a timestamp callback was registered while activity was enabled");
    clock_.use(callback);
    ++variables.timestamp_callbacks;
    has_callback_ = true;
  }

  // Buffers that are on loan never come back.
  void finalise() {
    std::lock_guard lock(mutex_);
    buffers_.clear();
    enabled_.reset();
    request_ = nullptr, complete_ = nullptr;
    clock_.use(nullptr);
    has_callback_ = false;
    variables.enabled_kinds = variables.buffers_on_loan = 0;
  }

  uint64_t timestamp() const { return clock_.now(); }

  void set_enabled(CUpti_ActivityKind kind, bool is_enabled) {
    std::lock_guard lock(mutex_);
    if (is_enabled && kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) is_first_kernel_ = true;
    enabled_.set(kind, is_enabled);
    variables.enabled_kinds = enabled_.count();
    // CUPTI 13.0 has been seen to leak GPU memory when graphs run like this.
    if (enabled_[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL] &&
        !(enabled_[CUPTI_ACTIVITY_KIND_MEMCPY] && enabled_[CUPTI_ACTIVITY_KIND_MEMSET])) {
      variables.has_traced_kernels_alone = 1;
    }
  }

  size_t take_dropped() {
    std::lock_guard lock(mutex_);
    return std::exchange(dropped_, 0);
  }

  void record(const std::shared_ptr<Operation>& operation) {
    std::lock_guard lock(mutex_);
    const Kind kind = operation->work.kind;
    const records::Shape shape = records::shape_of(operation->work);
    const auto needed = kind == Kind::kEvent ? CUPTI_ACTIVITY_KIND_SYNCHRONIZATION : shape.kind;
    if (kind == Kind::kOther ? enabled_.none() : !enabled_[needed]) return;
    if (operation->graph ? variables.loses_graph_work + 0 : take_one(variables.records_to_lose))
      return;
    // In 12.8 and 12.9 that is done on the GPU, where it can make one stream wait for another.
    if (kind == Kind::kEvent && version_ >= 26 && version_ < 130000) ++variables.timed_events;
    Buffer* buffer = take_one(variables.records_to_drop) ? nullptr : buffer_with_room(shape.size);
    if (!buffer) {
      ++dropped_;
      return;
    }
    const bool is_untimed = take_one(variables.records_to_leave_untimed) ||
                            (kind == Kind::kKernel && std::exchange(is_first_kernel_, false) &&
                             does_callback_lose_kernels());
    buffer->slots.push_back({operation, buffer->used, is_untimed});
    buffer->used += shape.size;
    if (buffer->slots.size() == buffer->most_records) seal(*buffer);
  }

  CUptiResult flush(bool is_forced) {
    std::unique_lock lock(mutex_);
    if (is_in_buffer_callback_) misuse("a flush from a buffer callback");
    if (!complete_) return CUPTI_ERROR_INVALID_OPERATION;
    asked_ = std::max(asked_, is_forced ? Flush::kForced : Flush::kComplete);
    const uint64_t round = rounds_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return rounds_ != round; });
    ++(is_forced ? variables.forced_flushes : variables.flushes);
    return CUPTI_SUCCESS;
  }

 private:
  enum class Flush { kNone, kComplete, kForced };

  struct Slot {
    std::shared_ptr<Operation> operation;
    size_t offset;
    bool is_untimed;
  };

  struct Buffer {
    uint8_t* memory = nullptr;
    size_t size = 0, most_records = 0, used = 0;
    std::thread::id owner;
    bool is_full = false;
    std::vector<Slot> slots;

    bool is_complete(int64_t now) const {
      return std::all_of(slots.rbegin(), slots.rend(),
                         [&](const Slot& slot) { return slot.operation->end_ns <= now; });
    }
  };

  static bool take_one(std::atomic<int64_t>& count) { return count > 0 && count-- > 0; }

  // NVIDIA's known issue, from CUDA 12.6 Update 2 until 13.1. Registering again also sets it off.
  bool does_callback_lose_kernels() const {
    const uint32_t fixed_in = variables.timestamp_callbacks > 1 ? 130200 : 130100;
    return has_callback_ && version_ >= 24 && version_ < fixed_in;
  }

  void seal(Buffer& buffer) {
    buffer.is_full = true;
    changed_.notify_all();
  }

  Buffer* buffer_with_room(size_t size) {
    // From CUDA 13 each thread has a buffer of its own.
    const auto owner = version_ >= 130000 ? std::this_thread::get_id() : std::thread::id();
    const auto open = std::find_if(buffers_.begin(), buffers_.end(), [&](const Buffer& buffer) {
      return !buffer.is_full && buffer.owner == owner;
    });
    if (open != buffers_.end()) {
      if (open->used + size <= open->size) return &*open;
      seal(*open);
    }
    return request_ ? borrow(owner, size) : nullptr;
  }

  Buffer* borrow(std::thread::id owner, size_t least_size) {
    Buffer buffer;
    buffer.owner = owner;
    is_in_buffer_callback_ = true;
    request_(&buffer.memory, &buffer.size, &buffer.most_records);
    is_in_buffer_callback_ = false;
    if (!buffer.memory && version_ < 27) misuse("a NULL buffer, which crashes CUPTI before 12.9");
    if (!buffer.memory) return nullptr;
    if (reinterpret_cast<uintptr_t>(buffer.memory) % 8) misuse("a misaligned buffer");
    if (buffer.size < least_size) misuse("a buffer too small for one record");
    if (variables.records_per_buffer) buffer.most_records = variables.records_per_buffer;
    ++variables.buffers_on_loan;
    return &buffers_.emplace_front(std::move(buffer));
  }

  void deliver_forever() {
    std::unique_lock lock(mutex_);
    while (true) {
      const Flush flush = std::exchange(asked_, Flush::kNone);
      const int64_t now = now_ns();
      buffers_.remove_if([&](const Buffer& buffer) {
        const bool is_wanted = buffer.is_full || flush == Flush::kComplete;
        if (flush != Flush::kForced && !(is_wanted && buffer.is_complete(now))) return false;
        deliver(buffer, now);
        return true;
      });
      ++rounds_;
      changed_.notify_all();
      changed_.wait_for(lock, std::chrono::milliseconds(1));
    }
  }

  void deliver(const Buffer& buffer, int64_t now) {
    clock_.calibrate();
    for (const auto& [operation, offset, is_untimed] : buffer.slots) {
      const int64_t end = operation->end_ns, start = end - operation->work.duration_ns;
      const bool has_times = end <= now && !is_untimed;
      records::Writer(buffer.memory + offset, *operation, has_times ? clock_.stamp(start) : 0,
                      has_times ? clock_.stamp(end) : 0)
          .write();
      if (end > now && variables.forces_incomplete_records) {
        reinterpret_cast<CUpti_Activity*>(buffer.memory + offset)->kind =
            CUPTI_ACTIVITY_KIND_INVALID;
      }
    }
    is_in_buffer_callback_ = true;
    const int64_t before = now_ns();
    complete_(nullptr, 0, buffer.memory, buffer.size, buffer.used);
    variables.delivery_ns += now_ns() - before;
    is_in_buffer_callback_ = false;
    --variables.buffers_on_loan;
    variables.delivered_records += buffer.slots.size();
  }

  const uint32_t version_;
  std::recursive_mutex mutex_;
  std::condition_variable_any changed_;
  CUpti_BuffersCallbackRequestFunc request_ = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete_ = nullptr;
  std::bitset<CUPTI_ACTIVITY_KIND_COUNT> enabled_;
  std::list<Buffer> buffers_;
  RecordClock clock_;
  Flush asked_ = Flush::kNone;
  uint64_t rounds_ = 0;
  size_t dropped_ = 0;
  bool has_callback_ = false, is_first_kernel_ = false, is_in_buffer_callback_ = false;
};

}  // namespace simulated
