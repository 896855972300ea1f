// A thread that does a short job on a given core. A thread of the program that was running there
// stands still meanwhile, as it does for any other task, so none of its calls is interrupted.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "record/core/capture.h"

namespace marey {

// Asks the scheduler to run the calling thread as soon as it wakes. Linux listens from 6.12 on.
void ask_for_short_turns();

class Probe {
 public:
  // Adds the thread to the capture's workers, which stop in the order in which they were added.
  void add_to(Capture& capture, const std::shared_ptr<void>& owner);

  // Waits for the job. Returns false if it was not run, since the thread did not get the core.
  bool run(int core, const std::function<void()>& job);

 private:
  BackgroundThread::Clock::time_point serve();
  void move_to(int core);

  BackgroundThread* thread_ = nullptr;
  std::mutex mutex_;
  std::condition_variable done_;
  const std::function<void()>* job_ = nullptr;  // Null again once the thread has taken it.
  bool is_done_ = false;
  pid_t tid_ = 0;
  int core_ = -1;
};

}  // namespace marey
