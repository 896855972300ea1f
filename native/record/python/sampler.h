// Samples every Python thread at 100 Hz, and records how each stack changed since the last tick.
#pragma once

#include "record/python/stack_reader.h"
#include "record/core/capture.h"

namespace marey {

// A thread that is busy with marey's own work, or 0.
inline std::atomic<uint32_t> unsampled_tid{0};

class Sampler {
 public:
  // Throws std::system_error if stacks cannot be read here.
  explicit Sampler(Capture& capture) : capture_(capture) {}

  BackgroundThread::Clock::time_point tick();
  // Ends every sampled frame.
  void finish();

 private:
  struct Sampled {
    ThreadLabel label;
    std::vector<FrameId> stack;
    std::vector<uint32_t> numbers;  // Of each frame's event, or 0 if it was dropped.
    uint32_t next_number = 0;
    int64_t cpu_ns = -1;
    uint64_t last_seen = 0;
  };

  void sample_all();
  bool sample(const PythonThread& thread, Sampled& sampled, uint64_t ticks);
  void end_frames(Sampled& sampled, size_t keep, uint64_t ticks);

  Capture& capture_;
  StackReader reader_;
  std::optional<Writer> writer_;
  std::unordered_map<uint64_t, Sampled> sampled_;  // By Python's id for the thread.
  std::vector<PythonThread> threads_;
  std::vector<FrameId> stack_;
  std::vector<const FunctionName*> names_;
  BackgroundThread::Clock::time_point due_{};
  uint64_t round_ = 0;
};

}  // namespace marey
