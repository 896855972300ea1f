// Sends one event to every capture that wants it. This is the hot path of all sources.
#pragma once

#include "recorder/capture.h"

namespace marey {

#define MAREY_HOT inline __attribute__((always_inline))

MAREY_HOT bool is_wanted(Source source) {
  return routing.wanted[source].load(std::memory_order_relaxed) != 0;
}

// Calls write(writer, bit) for each of `captures`.
template <class Write>
MAREY_HOT void for_each_writer(ThreadState& thread, uint32_t captures, Write write) {
  for (; captures != 0; captures &= captures - 1) {
    const int slot = __builtin_ctz(captures);
    auto& writer = thread.writers[slot];
    if (__builtin_expect(writer == nullptr, 0)) {
      writer.reset(new Writer(routing.captures[slot]->pool(), ChunkKind::kEvents, &thread.label));
    }
    write(*writer, 1u << slot);
  }
}

MAREY_HOT uint32_t captures_wanting(const ThreadState& thread, Source source) {
  const uint32_t wanted = routing.wanted[source].load();
  return wanted & (routing.process_wide.load(std::memory_order_relaxed) |
                   thread.own_captures.load(std::memory_order_relaxed));
}

// Callers hold the GIL or a WritingGuard, and run no Python code in between.
MAREY_HOT Token begin_event(ThreadState& thread, Source source, RecordKind kind, const Name& name,
                            Fields fields = {}) {
  const uint32_t captures = captures_wanting(thread, source);
  Token token{0, routing.epoch.load(std::memory_order_relaxed), thread.label.serial,
              ++thread.next_number};
  for_each_writer(thread, captures, [&](Writer& writer, uint32_t bit) {
    if (writer.event(kind, name, token.number, fields)) token.captures |= bit;
  });
  return token;
}

MAREY_HOT uint32_t captures_holding(const Token& token) {
  uint32_t captures = token.captures & routing.live.load();
  if (__builtin_expect(token.epoch == routing.epoch.load(std::memory_order_relaxed), 1)) {
    return captures;
  }
  for (uint32_t rest = captures; rest != 0; rest &= rest - 1) {
    const int slot = __builtin_ctz(rest);
    if (routing.start_epoch[slot] > token.epoch) captures &= ~(1u << slot);
  }
  return captures;
}

inline void end_detached_event(ThreadState& thread, const Token& token, Fields fields) {
  std::string tail(8, '\0');
  std::memcpy(tail.data(), &token.thread, sizeof token.thread);
  if (fields.size != 0) tail.append(fields.data, fields.size);
  const Fields all{tail.data(), fields.size + 8, fields.size_without_args + 8};
  for_each_writer(thread, captures_holding(token), [&](Writer& writer, uint32_t) {
    writer.record(RecordKind::kEndDetached, token.number, writer.now(), all);
  });
}

MAREY_HOT void end_event(ThreadState& thread, const Token& token, bool detached = false,
                         Fields fields = {}) {
  if (__builtin_expect(detached || token.thread != thread.label.serial, 0)) {
    return end_detached_event(thread, token, fields);
  }
  for_each_writer(thread, captures_holding(token), [&](Writer& writer, uint32_t) {
    writer.record(RecordKind::kEnd, token.number, writer.now(), fields);
  });
}

// Stands in for the GIL, which is what keeps a capture from closing under other writers.
class WritingGuard {
 public:
  explicit WritingGuard(ThreadState& thread) : thread_(thread) { thread_.writing.store(true); }
  ~WritingGuard() { thread_.writing.store(false, std::memory_order_release); }

 private:
  ThreadState& thread_;
};

// Builds the fields of one record.
class FieldBuffer {
 public:
  template <class T>
  void add(FieldTag tag, const T& value) {
    const FieldHeader header{tag, sizeof value};
    std::memcpy(fixed_ + size_, &header, sizeof header);
    std::memcpy(fixed_ + size_ + sizeof header, &value, sizeof value);
    size_ += sizeof header + sizeof value;
  }

  // Where encoded arguments are appended. No other field may be added afterwards.
  std::string& args() {
    if (with_args_.empty()) {
      with_args_.reserve(256);
      with_args_.assign(fixed_, size_).append(sizeof(FieldHeader), '\0');
    }
    return with_args_;
  }

  Fields fields() {
    if (with_args_.empty()) return {fixed_, size_, size_};
    const auto total = static_cast<uint32_t>(with_args_.size());
    const FieldHeader header{FieldTag::kArgs, static_cast<uint16_t>(total - size_ - sizeof header)};
    std::memcpy(with_args_.data() + size_, &header, sizeof header);
    return {with_args_.data(), total, size_};
  }

 private:
  char fixed_[64];
  uint32_t size_ = 0;
  std::string with_args_;
};

}  // namespace marey
