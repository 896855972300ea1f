#include "record/core/mirror.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

namespace marey {

using namespace std::chrono_literals;

Mirror::Mirror(ChunkPool& pool, const std::string& source, const std::string& destination)
    : thread("marey-copy", [this] { return step(); }),
      pool_(pool),
      source_(source, O_RDONLY),
      destination_(destination, O_RDWR | O_CREAT | O_EXCL),
      buffer_(pool.chunk_size(), '\0') {
  destination_.mark_live();
}

BackgroundThread::Clock::time_point Mirror::step() {
  const uint64_t asked = flushes_asked_;
  whole_ = copy_all();
  if (!whole_ && !warned_) {
    warned_ = true;
    warn("cannot copy to " + destination_.path() + " (" + std::strerror(errno) +
         "). The events stay in " + source_.path() + ".");
  }
  flushes_done_ = asked;
  return BackgroundThread::Clock::now() + 200ms;
}

bool Mirror::copy_all() {
  // Read before the chunks and written after them, so it never promises more than was copied.
  FileHeader header;
  if (!source_.read_at(&header, sizeof header, 0)) return false;
  watched_.merge(pool_.take_changes());
  if (destination_.size() < destination_size_) {  // Truncated from outside.
    for (uint64_t index = 1; index < copied_.size(); ++index) watched_.insert(index);
    copied_.clear();
  }
  for (auto index = watched_.begin(); index != watched_.end(); ++progress_) {
    bool is_final = false;
    if (!copy_chunk(*index, is_final)) return false;
    index = is_final ? watched_.erase(index) : std::next(index);
  }
  const off_t size = header.status[header.status_serial % 2].chunks_used * header.chunk_size;
  if (destination_.size() < size && ftruncate(destination_.descriptor(), size) != 0) return false;
  destination_size_ = size;
  return destination_.write_at(&header, sizeof header, 0);
}

bool Mirror::copy_chunk(uint64_t index, bool& is_final) {
  if (index >= copied_.size()) copied_.resize(index + 1);
  Copied& copied = copied_[index];
  const off_t start = index * buffer_.size();
  ChunkHeader header, again;
  if (!source_.read_at(&header, sizeof header, start)) return false;

  const bool in_use = header.magic == kChunkMagic && header.committed <= buffer_.size();
  if (copied.sequence != 0 && (!in_use || header.sequence != copied.sequence)) {
    const ChunkHeader blank{};
    if (!destination_.write_at(&blank, sizeof blank, start)) return false;
    copied = {};
  }
  is_final = !in_use;
  if (!in_use) return true;

  const uint32_t from = std::max<uint32_t>(copied.size, sizeof header);
  if (header.committed > from) {
    const size_t count = header.committed - from;
    if (!source_.read_at(buffer_.data(), count, start + from)) return false;
    if (!source_.read_at(&again, sizeof again, start)) return false;
    if (again.magic != kChunkMagic || again.sequence != header.sequence) return true;
    if (!destination_.write_at(buffer_.data(), count, start + from)) return false;
    if (!destination_.write_at(&header, sizeof header, start)) return false;
    copied = {header.sequence, header.committed};
  }
  is_final = header.sealed != 0;
  return true;
}

bool Mirror::flush() {
  using Clock = BackgroundThread::Clock;
  constexpr auto kPatience = 5s;
  const uint64_t asked = ++flushes_asked_;
  if (!thread.start()) return false;
  thread.wake();
  uint64_t seen = progress_;
  for (auto deadline = Clock::now() + kPatience; flushes_done_ < asked;) {
    std::this_thread::sleep_for(200us);
    if (progress_ != seen) {
      seen = progress_;
      deadline = Clock::now() + kPatience;
    } else if (Clock::now() > deadline) {
      warn(destination_.path() + " does not answer. The events stay in " + source_.path() + ".");
      return false;
    }
  }
  return whole_;
}

void Mirror::close_in_child() {
  source_.close();
  destination_.close();
}

}  // namespace marey
