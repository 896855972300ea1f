// Keeps a SIGBUS inside one of our mappings (a truncated file, a failing disk) from killing the
// program: the page is replaced by plain memory, and the mapping's owner is told.
#pragma once

#include <atomic>
#include <cstddef>

namespace marey {

struct GuardedRange {
  std::atomic<char*> base{nullptr};
  std::atomic<size_t> size{0};
  std::atomic<bool> faulted{false};
  std::atomic<int> descriptor{-1};
  std::atomic<size_t> file_size{0};
};

// Null if too many ranges are guarded.
GuardedRange* guard_range(char* base, size_t size);
void unguard_range(GuardedRange* range);

// Puts our handler back in front of one installed since, such as faulthandler's or a DataLoader
// worker's. Those still get every SIGBUS that is not ours.
void renew_fault_guard();

void reset_fault_guard_in_child();

}  // namespace marey
