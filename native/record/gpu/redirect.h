// Sends the process's calls of a library's functions to functions of ours, for good. Only tables of
// addresses are changed, never code.
#pragma once

#include <vector>

namespace marey {

struct Redirect {
  const char* name;
  void* original;  // Null if this release of the library has no such function.
  void* replacement;
};

// It covers later lookups by name, and the addresses that loaded libraries have already bound or
// stored in their static data. It leaves out the library itself, marey, and addresses on the heap.
// Whatever the system forbids to change stays as it is. Throws std::bad_alloc.
void redirect(const std::vector<Redirect>& redirects);

}  // namespace marey
