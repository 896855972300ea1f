#include "gpu.h"

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <mutex>
#include <thread>

namespace sim {
namespace {

struct Gpu {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Queue*> queues;
  int queues_on[kDevices] = {};

  Queue* next_to_finish() {
    Queue* next = nullptr;
    for (Queue* queue : queues) {
      if (queue->pending.empty()) continue;
      if (!next || queue->pending.front().end < next->pending.front().end) next = queue;
    }
    return next;
  }

  void run() {
    std::unique_lock lock(mutex);
    for (;;) {
      Queue* queue = dial("hung") ? nullptr : next_to_finish();
      if (!queue) {
        changed.wait(lock);
      } else if (int64_t left = queue->pending.front().end - now(); left > 0) {
        changed.wait_for(lock, std::chrono::nanoseconds(left));
      } else {
        complete(*queue, lock);
      }
    }
  }

  void complete(Queue& queue, std::unique_lock<std::mutex>& lock) {
    Command command = queue.pending.front();
    bool held_back = dial("holds_records_back");
    if (command.plan.untimed) command.start = command.end = 0;
    lock.unlock();
    if (command.on_signal) command.on_signal(command);
    if (command.on_retire && !held_back) command.on_retire(command);
    lock.lock();
    if (command.on_retire && held_back) queue.unretired.push_back(command);
    queue.pending.pop_front();
    --dial("commands_pending");
    changed.notify_all();
  }
};

// Never destroyed, since its thread outlives exit handlers.
Gpu& gpu = *new Gpu;

}  // namespace

Queue* create_queue(int device) {
  std::lock_guard lock(gpu.mutex);
  if (gpu.queues.empty()) std::thread([] { gpu.run(); }).detach();
  return gpu.queues.emplace_back(new Queue{device, gpu.queues_on[device]++});
}

void submit(Queue& queue, Command command) {
  std::lock_guard lock(gpu.mutex);
  const Plan& plan = command.plan;
  command.start = plan.start_ns ? plan.start_ns : std::max(now(), queue.busy_until) + plan.delay_ns;
  command.end = queue.busy_until = command.start + plan.duration_ns;
  queue.pending.push_back(std::move(command));
  ++dial("commands_pending");
  gpu.changed.notify_all();
}

void finish(Queue& queue) {
  std::unique_lock lock(gpu.mutex);
  gpu.changed.wait(lock, [&] { return queue.pending.empty(); });
  for (const Command& command : queue.unretired) command.on_retire(command);
  queue.unretired.clear();
}

uint64_t now() {
  timespec time;
  clock_gettime(CLOCK_BOOTTIME, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

void pause_for(int64_t nanoseconds) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds));
}

void fail(const std::string& why) {
  fprintf(stderr, "ROCm stand-in: %s\n", why.c_str());
  abort();
}

std::atomic<int64_t>& dial(const char* name) {
  static auto& dials = *[] {
    auto* dials = new std::map<std::string, std::atomic<int64_t>, std::less<>>;
    for (const char* name :
         {"may_initialise", "hung", "holds_records_back", "delivery_delay_ns", "start_delay_ns",
          "flush_blocks", "timestamp_is_zero", "roctracer_is_stopped", "roctracer_major",
          "refuses_tracing", "records_dropped", "loses_graph_work", "kernels_to_lose",
          "copies_with_kernels",
          // The rest are for tests to read.
          "commands_pending", "buffers_in_flight", "buffers_self_drained", "records_delivered",
          "syncs", "flushes", "roctracer_domains", "sdk_tracing_contexts",
          "sdk_intercepts_queues"}) {
      (*dials)[name] = 0;
    }
    return dials;
  }();
  auto found = dials.find(name);
  if (found == dials.end()) fail(std::string("there is no dial called ") + name);
  return found->second;
}

void wait_while(const char* name) {
  while (dial(name)) pause_for(200'000);
}

extern "C" int64_t sim_get(const char* name) { return dial(name); }

extern "C" void sim_set(const char* name, int64_t value) {
  std::lock_guard lock(gpu.mutex);
  dial(name) = value;
  gpu.changed.notify_all();
}

}  // namespace sim
