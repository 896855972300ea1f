#include "recorder/disk_share.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

namespace marey {
namespace {

// A file grows only to this many times the room that it leaves. So busy processes end up with equal
// parts, and there is always something left for one that starts later.
constexpr int64_t kMostTimesTheRoomLeft = 8;
// Whoever holds the lock may have been suspended.
constexpr int kLockAttempts = 2000;
constexpr int kLockPauseUs = 200;

bool set_lock(int descriptor, short type) {
  struct flock lock{};
  lock.l_type = type;
  return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

DiskShare::DiskShare(const std::string& path, int64_t limit)
    : file_(path, O_RDWR | O_CREAT), account_{limit, 0} {
  update([] {});
}

// If the file cannot be used, this process goes on from the account as it last knew it.
template <class Change>
void DiskShare::update(Change change) {
  const int descriptor = file_.descriptor();
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    if (set_lock(descriptor, F_WRLCK) || errno != EAGAIN) break;
    usleep(kLockPauseUs);
  }
  if (Account stored; file_.read_at(&stored, sizeof stored, 0)) account_ = stored;
  change();
  file_.write_at(&account_, sizeof account_, 0);
  set_lock(descriptor, F_UNLCK);
}

size_t DiskShare::reach() const {
  const int64_t room = std::max<int64_t>(account_.limit - account_.used, 0);
  return room / (kMostTimesTheRoomLeft + 1) * kMostTimesTheRoomLeft;
}

size_t DiskShare::take(size_t size, size_t wanted, size_t grain) {
  size_t taken = 0;
  update([&] {
    const int64_t fair = reach() - size / (kMostTimesTheRoomLeft + 1);
    taken = std::clamp<int64_t>(fair, 0, wanted) / grain * grain;
    account_.used += taken;
  });
  return taken;
}

void DiskShare::give_back(size_t count) {
  update([&] { account_.used -= std::min<int64_t>(count, account_.used); });
}

}  // namespace marey
