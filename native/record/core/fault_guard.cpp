#include "record/core/fault_guard.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <mutex>
#include <new>

namespace marey {
namespace {

constexpr int kMaxDisplaced = 8;
// A handler that returns without curing the fault is called again at once, for ever.
constexpr int kRepeatsBeforeNextHandler = 1000;

GuardedRange ranges[64];
std::mutex install_mutex;
int guarded_count = 0;
uintptr_t page_size = 0;

struct sigaction displaced[kMaxDisplaced];  // Oldest first.
std::atomic<int> displaced_count{0};
std::atomic<int> nesting{0};
std::atomic<void*> last_address{nullptr};
std::atomic<int> repeats{0};

bool patch_our_page(char* address) {
  for (GuardedRange& range : ranges) {
    char* base = range.base.load();
    if (base == nullptr || address < base || address >= base + range.size.load()) continue;
    char* page = address - reinterpret_cast<uintptr_t>(address) % page_size;
    const void* patched = mmap(page, page_size, PROT_READ | PROT_WRITE,
                               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    range.faulted.store(true);
    return patched != MAP_FAILED;
  }
  return false;
}

// A displaced handler may itself chain to ours, so each nested call goes one handler further back.
void pass_on(int signal, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  if (is_fault) repeats = last_address.exchange(info->si_addr) == info->si_addr ? repeats + 1 : 0;
  const int index = displaced_count - 1 - nesting++ - repeats / kRepeatsBeforeNextHandler;
  const auto handler = index < 0 ? SIG_DFL : displaced[index].sa_handler;
  if (handler == SIG_DFL || (handler == SIG_IGN && is_fault)) {
    ::signal(signal, SIG_DFL);
    if (!is_fault) raise(signal);
  } else if (handler != SIG_IGN && (displaced[index].sa_flags & SA_SIGINFO)) {
    displaced[index].sa_sigaction(signal, info, context);
  } else if (handler != SIG_IGN) {
    handler(signal);
  }
  --nesting;
}

// A handler that got in front of ours a moment ago, as faulthandler's can, reports the fault and
// sends it on without its address. If it is ours, returning brings it back with the address.
bool may_be_ours_sent_on(const siginfo_t* info) {
  if (info->si_code != SI_TKILL || info->si_pid != getpid() || nesting > 0) return false;
  for (const GuardedRange& range : ranges) {
    struct stat found;
    if (range.base.load() != nullptr && fstat(range.descriptor, &found) == 0 &&
        static_cast<size_t>(found.st_size) < range.file_size) {
      return true;
    }
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool is_ours = info->si_code > 0 ? patch_our_page(static_cast<char*>(info->si_addr))
                                         : may_be_ours_sent_on(info);
  if (!is_ours) pass_on(signal, info, context);
  errno = saved_errno;
}

bool is_installed(struct sigaction& current) {
  sigaction(SIGBUS, nullptr, &current);
  return current.sa_sigaction == on_bus_error;
}

void install() {
  struct sigaction current;
  if (is_installed(current)) return;
  int index = 0;
  while (index < displaced_count && displaced[index].sa_handler != current.sa_handler) ++index;
  if (index == kMaxDisplaced) --index;
  displaced[index] = current;
  displaced_count = index + 1;

  struct sigaction ours{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigaction(SIGBUS, &ours, nullptr);
}

}  // namespace

GuardedRange* guard_range(char* base, size_t size) {
  std::lock_guard lock(install_mutex);
  page_size = sysconf(_SC_PAGESIZE);
  for (GuardedRange& range : ranges) {
    if (range.base.load() != nullptr) continue;
    range.faulted = false;
    range.size = size;
    range.file_size = 0;
    range.base = base;
    ++guarded_count;
    install();
    return &range;
  }
  return nullptr;
}

void unguard_range(GuardedRange* range) {
  std::lock_guard lock(install_mutex);
  range->base = nullptr;
  struct sigaction current;
  if (--guarded_count == 0 && is_installed(current) && displaced_count > 0) {
    sigaction(SIGBUS, &displaced[--displaced_count], nullptr);
  }
}

void renew_fault_guard() {
  std::lock_guard lock(install_mutex);
  if (guarded_count > 0) install();
}

void reset_fault_guard_in_child() {
  new (&install_mutex) std::mutex;
  for (GuardedRange& range : ranges) range.base = nullptr;
  guarded_count = 0;
}

}  // namespace marey
