#include "record/python/sampler.h"

#include <algorithm>

#include "record/interpreter/names.h"

namespace marey {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds kPeriod = 10ms;
// Keeps the ticks from locking onto a loop with the same period.
constexpr std::chrono::nanoseconds kJitter = 1ms;
constexpr int kAttempts = 5;

// The kernel's id for the CPU clock of any thread of this process. -1 if it has gone.
int64_t cpu_time_of(uint32_t tid) {
  timespec used;
  if (tid == 0 || clock_gettime(static_cast<clockid_t>(~tid << 3 | 6), &used) != 0) return -1;
  return int64_t{used.tv_sec} * 1'000'000'000 + used.tv_nsec;
}

}  // namespace

BackgroundThread::Clock::time_point Sampler::tick() {
  const auto now = BackgroundThread::Clock::now();
  if (round_++ == 0) due_ = now;
  const int64_t missed = (now - due_) / kPeriod;
  if (capture_.wants(kSamples)) {
    capture_.pool().counters.ticks_missed += missed;
    sample_all();
  } else {
    finish();
  }
  const std::chrono::nanoseconds jitter(mix(round_, round_) % (2 * kJitter.count()));
  return due_ += (missed + 1) * kPeriod - kJitter + jitter;
}

void Sampler::sample_all() {
  Counters& counters = capture_.pool().counters;
  if (!reader_.list_threads(threads_) && !reader_.list_threads(threads_)) {
    ++counters.ticks_missed;
    return;
  }
  if (!writer_) writer_.emplace(capture_.pool(), ChunkKind::kEvents, nullptr);
  reader_.trim_names();

  for (const PythonThread& thread : threads_) {
    if (thread.tid == 0) continue;  // It had not started when it was listed.
    if (capture_.only_tid() != 0 && thread.tid != capture_.only_tid()) continue;
    Sampled& sampled = sampled_[thread.id];
    sampled.last_seen = round_;
    if (thread.tid == unsampled_tid) {
      end_frames(sampled, 0, writer_->now());
      continue;
    }
    // A thread that has not run has the stack it had.
    const int64_t cpu_ns = cpu_time_of(thread.tid);
    if (cpu_ns >= 0 && cpu_ns == sampled.cpu_ns) continue;
    int attempt = 0;
    while (attempt < kAttempts && !sample(thread, sampled, writer_->now())) ++attempt;
    if (!capture_.wants(kSamples)) return finish();
    if (attempt == kAttempts) ++counters.stacks_unread;
    sampled.cpu_ns = attempt == kAttempts ? -1 : cpu_ns;
  }
  for (auto entry = sampled_.begin(); entry != sampled_.end();) {
    const bool gone = entry->second.last_seen != round_;
    if (gone) end_frames(entry->second, 0, writer_->now());
    entry = gone ? sampled_.erase(entry) : std::next(entry);
  }
}

bool Sampler::sample(const PythonThread& thread, Sampled& sampled, uint64_t ticks) {
  // A pause may have begun since the tick did.
  if (!reader_.read_stack(thread, stack_, capture_.wants(kDetailedOperators)) ||
      !capture_.wants(kSamples))
    return false;
  const size_t kept =
      std::mismatch(stack_.begin(), stack_.end(), sampled.stack.begin(), sampled.stack.end())
          .first -
      stack_.begin();
  names_.clear();
  for (size_t depth = kept; depth < stack_.size(); ++depth) {
    const bool is_recursion = depth > kept && stack_[depth] == stack_[depth - 1];
    names_.push_back(is_recursion ? names_.back() : reader_.name_of(stack_[depth]));
    if (names_.back() == nullptr) return false;
  }

  end_frames(sampled, kept, ticks);
  // A stack that starts in marey is one of its own threads.
  if (names_.empty() || (kept == 0 && names_[0]->category == Category::kHidden)) return true;
  if (sampled.label.tid != thread.tid && kept == 0) {
    // A thread that had not started when it was listed showed no id, or on 3.11 its creator's.
    if (!reader_.is_unchanged(thread)) return true;
    sampled.label = label_thread(thread.tid, kSampledThread);
  } else if (sampled.label.name.empty()) {
    sampled.label.name = label_thread(thread.tid, kSampledThread).name;
  }
  writer_->switch_thread(&sampled.label);
  Moment moment(writer_->clock(), ticks);
  for (const FunctionName* function : names_) {
    const PlainName name{function->category, function->text};
    if (++sampled.next_number == 0) ++sampled.next_number;
    const bool written =
        writer_->event(RecordKind::kBegin, name.name(), sampled.next_number, {}, moment);
    sampled.numbers.push_back(written ? sampled.next_number : 0);
  }
  sampled.stack = stack_;
  return true;
}

void Sampler::end_frames(Sampled& sampled, size_t keep, uint64_t ticks) {
  if (sampled.numbers.size() > keep) writer_->switch_thread(&sampled.label);
  for (; sampled.numbers.size() > keep; sampled.numbers.pop_back()) {
    if (sampled.numbers.back() != 0)
      writer_->record(RecordKind::kEnd, sampled.numbers.back(), ticks);
  }
  sampled.stack.resize(keep);
}

void Sampler::finish() {
  if (!writer_) return;
  const uint64_t ticks = writer_->now();
  for (auto& [id, sampled] : sampled_) end_frames(sampled, 0, ticks);
  writer_.reset();
  sampled_.clear();
}

}  // namespace marey
