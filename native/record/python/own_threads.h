// Threads that belong to the process and not to one capture. They stand down around a fork, and a
// forked child has none until it starts its own.
#pragma once

#include <vector>

#include "record/core/background_thread.h"

namespace marey {

// Every method needs the GIL, and must be a static object's.
class OwnThread {
 public:
  explicit OwnThread(BackgroundThread* (*make)()) : make_(make) { all().push_back(this); }

  bool start();
  // Lets go of the GIL while it waits, since the thread may be waiting for that.
  void stop();

  static bool is_any_wanted();
  static void stand_down_all();
  static void resume_all();

 private:
  static std::vector<OwnThread*>& all();
  bool is_wanted() const;
  void halt();

  BackgroundThread* (*make_)();
  BackgroundThread* thread_ = nullptr;
  pid_t pid_ = 0;
  bool is_wanted_ = false;
};

}  // namespace marey
