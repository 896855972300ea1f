// What the recorder keeps for each thread of the program.
#pragma once

#include <functional>
#include <memory>

#include "record/core/writer.h"
#include "common/source_api.h"

namespace marey {

constexpr int kMaxCaptures = 16;
constexpr uint32_t kPooledEvents = 32;

struct OpenCall {
  const void* code;
  Token token;
};

// Never freed, only reused, so a stale pointer is safe to compare against.
struct alignas(64) ThreadState {
  std::atomic<void*> owner{nullptr};
  // Set around writes made without the GIL. A closing capture waits for it.
  std::atomic<bool> writing{false};
  std::atomic<uint32_t> own_captures{0};  // Those with this thread as their scope.
  uint32_t next_number = 0;
  uint32_t pending_count = 0;  // None from here up is lent.
  bool has_run_tasks = false;
  std::unique_ptr<Writer> writers[kMaxCaptures];
  ThreadLabel label;

  // The asyncio task, as of this version of the interpreter's context.
  uint64_t context_version = UINT64_MAX;
  TaskField task{};

  uint64_t modules_key = 0;  // The nn.Modules that were running at the last operator.
  std::string modules;

  bool is_in_observer = false;
  uint64_t random = 0;

  std::vector<OpenCall> calls;
  uint32_t calls_generation = 0;

  Pending pending[kPooledEvents] = {};
};

// Looked up by thread pointer: thread-local storage costs a call in a loaded library, and a slow
// one once torch's libraries are loaded too.
inline std::atomic<ThreadState*> thread_cache[256];

ThreadState& find_this_thread(std::atomic<ThreadState*>& cached);

inline void* thread_pointer() {
#if defined(__x86_64__)
  void* self;
  asm("mov %%fs:0, %0" : "=r"(self));
  return self;
#else
  return __builtin_thread_pointer();
#endif
}

inline ThreadState& this_thread() {
  void* self = thread_pointer();
  auto& cached = thread_cache[reinterpret_cast<uintptr_t>(self) * 0x9e3779b97f4a7c15 >> 56];
  ThreadState* state = cached.load(std::memory_order_acquire);
  if (__builtin_expect(state && state->owner.load(std::memory_order_relaxed) == self, 1)) {
    return *state;
  }
  ThreadState& found = find_this_thread(cached);
  found.owner.store(self, std::memory_order_relaxed);
  return found;
}

// The innermost call of the last thread that exited with calls open, which means a lost hook.
Token last_abandoned_call();

// With this, the rare side pays for the ordering between `writing` and a capture's closing: the
// kernel makes every thread pass a barrier. Without it, each write needs a fence of its own.
inline std::atomic<bool> has_process_barrier{false};
void enable_process_barrier();
void process_barrier();

// No thread starts or exits meanwhile.
void for_each_thread(const std::function<void(ThreadState&)>& visit);

// Gives a new serial, and the name set below or else the system's.
ThreadLabel label_thread(uint32_t tid, uint16_t flags);
void set_thread_name(uint32_t tid, std::string name);
// For a calling thread that recorded something before it was named.
void relabel_this_thread();

// For other rarely used tables, since a forked child never finds this one locked.
std::mutex& fork_safe_mutex();

void lock_threads_for_fork();
void unlock_threads_in_parent();
void reset_threads_in_child();

}  // namespace marey
