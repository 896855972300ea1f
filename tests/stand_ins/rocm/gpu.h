// A simulated AMD GPU. It lives in the HSA stand-in, which the other libraries link to.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace sim {

constexpr int kDevices = 2;
// The kernel driver numbers CPU sockets and GPUs together, sockets first.
constexpr int kSockets = 2;

enum class Work { kKernel, kToDevice, kToHost, kWithinDevice, kFill, kBarrier, kUnheardOf };

// How the next piece of work goes. simulated_hip.py mirrors it.
struct Plan {
  int64_t delay_ns = 0;
  int64_t duration_ns = 1000;
  int64_t start_ns = 0;  // on the vendor's clock; 0 is as soon as the stream and the delay allow
  bool fills_buffer = false;
  bool after_barrier = false;
  bool nameless = false;
  bool untimed = false;
  bool unheard_of = false;
};

struct Command {
  Work work;
  Plan plan;
  std::string name;
  std::array<uint32_t, 3> grid = {1, 1, 1};
  std::array<uint32_t, 3> block = {1, 1, 1};
  uint32_t shared_bytes = 0;
  size_t bytes = 0;
  bool in_graph = false;
  int device = 0;
  int queue = 0;
  uint64_t start = 0;
  uint64_t end = 0;
  // The sdk hears of a completion from a signal, and roctracer when HIP retires the command.
  std::function<void(const Command&)> on_signal;
  std::function<void(const Command&)> on_retire;
};

struct Queue {
  int device;
  int index;
  uint64_t busy_until = 0;
  std::deque<Command> pending;
  std::vector<Command> unretired;
};

Queue* create_queue(int device);
void submit(Queue& queue, Command command);
void finish(Queue& queue);

uint64_t now();
void pause_for(int64_t nanoseconds);
[[noreturn]] void fail(const std::string& why);

// Numbers that a test sets or reads by name. gpu.cpp lists them.
std::atomic<int64_t>& dial(const char* name);
void wait_while(const char* name);

}  // namespace sim
