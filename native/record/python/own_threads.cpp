#include "record/python/own_threads.h"

#include "record/python/module.h"

#include <unistd.h>

#include <algorithm>

namespace marey {

std::vector<OwnThread*>& OwnThread::all() {
  static auto& threads = *new std::vector<OwnThread*>;
  return threads;
}

bool OwnThread::is_wanted() const { return is_wanted_ && pid_ == getpid(); }

bool OwnThread::start() {
  if (pid_ != getpid()) thread_ = make_();  // The parent's is leaked, as it may be locked.
  pid_ = getpid();
  is_wanted_ = true;
  return thread_->start();
}

void OwnThread::halt() {
  run_without_gil([this] { thread_->stop(std::chrono::milliseconds(200)); });
}

void OwnThread::stop() {
  if (!is_wanted()) return;
  is_wanted_ = false;
  halt();
  if (is_wanted_) thread_->start();  // Another thread asked for it meanwhile.
}

bool OwnThread::is_any_wanted() {
  return std::any_of(all().begin(), all().end(), [](OwnThread* each) { return each->is_wanted(); });
}

void OwnThread::stand_down_all() {
  for (OwnThread* each : all()) {
    if (each->is_wanted()) each->halt();
  }
}

void OwnThread::resume_all() {
  for (OwnThread* each : all()) {
    if (each->is_wanted()) each->thread_->start();
  }
}

}  // namespace marey
