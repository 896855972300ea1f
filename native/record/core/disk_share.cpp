#include "record/core/disk_share.h"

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

// One byte's lock orders the changes, and every user of the file shares the other's.
enum LockedByte { kChanging, kUsing };

bool set_lock(int descriptor, LockedByte byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = byte;
  lock.l_len = 1;
  return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

DiskShare::DiskShare(const Setting& setting)
    : file_(setting.path, O_RDWR | O_CREAT),
      account_(setting.opening),
      is_temporary_(setting.is_temporary) {
  set_lock(file_.descriptor(), kUsing, F_RDLCK);
  update([] {});
}

void DiskShare::leave() {
  if (is_temporary_ && set_lock(file_.descriptor(), kUsing, F_WRLCK)) unlink(file_.path().c_str());
  set_lock(file_.descriptor(), kUsing, F_UNLCK);
}

// If the file cannot be used, this process goes on from the account as it last knew it.
template <class Change>
void DiskShare::update(Change change) {
  const int descriptor = file_.descriptor();
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    if (set_lock(descriptor, kChanging, F_WRLCK) || errno != EAGAIN) break;
    usleep(kLockPauseUs);
  }
  if (Account stored; file_.read_at(&stored, sizeof stored, 0)) account_ = stored;
  change();
  file_.write_at(&account_, sizeof account_, 0);
  set_lock(descriptor, kChanging, F_UNLCK);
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
