#include "record/gpu/redirect.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "record/gpu/libraries.h"

namespace marey {
namespace {

const uintptr_t kPageSize = sysconf(_SC_PAGESIZE);

// Returns -1 if it is unknown.
int protection_of(uintptr_t address) {
  FILE* maps = fopen("/proc/self/maps", "re");
  if (maps == nullptr) return -1;
  int protection = -1;
  uintptr_t start, end;
  char modes[5];
  while (protection < 0 &&
         fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &start, &end, modes) == 3) {
    if (address < start || address >= end) continue;
    protection = (modes[0] == 'r' ? PROT_READ : 0) | (modes[1] == 'w' ? PROT_WRITE : 0) |
                 (modes[2] == 'x' ? PROT_EXEC : 0);
  }
  fclose(maps);
  return protection;
}

// In one step, since another thread may be calling through it.
__attribute__((no_sanitize("address", "thread"))) void replace_word(uintptr_t address,
                                                                    uintptr_t from, uintptr_t to) {
  const int protection = protection_of(address);
  if (protection < 0) return;
  void* page = reinterpret_cast<void*>(address & ~(kPageSize - 1));
  const bool is_read_only = !(protection & PROT_WRITE);
  if (is_read_only && mprotect(page, kPageSize, protection | PROT_WRITE) != 0) return;
  __sync_val_compare_and_swap(reinterpret_cast<uintptr_t*>(address), from, to);
  if (is_read_only) mprotect(page, kPageSize, protection);
}

// dlsym and the loader both add a symbol's value to its library's base, wherever that leads.
void redirect_symbol(const Redirect& redirect) {
  Dl_info info{};
  void* entry = nullptr;
  if (!dladdr1(redirect.original, &info, &entry, RTLD_DL_SYMENT) || entry == nullptr) return;
  if (std::strcmp(info.dli_sname, redirect.name) != 0) return;
  const auto& value = static_cast<const ElfW(Sym)*>(entry)->st_value;
  const uintptr_t distance = reinterpret_cast<uintptr_t>(redirect.replacement) -
                             reinterpret_cast<uintptr_t>(redirect.original);
  replace_word(reinterpret_cast<uintptr_t>(&value), value, value + distance);
}

// Only a page that was written to can hold an address. GPU libraries have gigabytes of others,
// which must not be read from the disk for this.
class PageMap {
 public:
  ~PageMap() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  // Every page, where the kernel does not tell.
  std::vector<uintptr_t> written_pages(uintptr_t start, uintptr_t end) const {
    constexpr uint64_t kPresent = 1ull << 63, kSwapped = 1ull << 62, kFromFile = 1ull << 61;
    const uintptr_t first = start / kPageSize;
    std::vector<uint64_t> states((end + kPageSize - 1) / kPageSize - first);
    const ssize_t size = states.size() * sizeof states[0];
    const bool is_told = pread(descriptor_, states.data(), size, first * sizeof states[0]) == size;
    std::vector<uintptr_t> pages;
    for (size_t index = 0; index < states.size(); ++index) {
      const bool is_written = states[index] & (kPresent | kSwapped) && !(states[index] & kFromFile);
      if (is_written || !is_told) pages.push_back((first + index) * kPageSize);
    }
    return pages;
  }

 private:
  const int descriptor_ = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
};

void redirect_addresses_in(uintptr_t page, const std::vector<Redirect>& redirects) {
  std::vector<void*> words(kPageSize / sizeof(void*));
  // The kernel copies it, so that a page that its library has protected is no fault.
  const iovec copy{words.data(), kPageSize}, source{reinterpret_cast<void*>(page), kPageSize};
  if (process_vm_readv(getpid(), &copy, 1, &source, 1, 0) < 0) return;
  for (size_t index = 0; index < words.size(); ++index) {
    if (words[index] == nullptr) continue;
    for (const Redirect& each : redirects) {
      if (words[index] != each.original) continue;
      replace_word(page + index * sizeof(void*), reinterpret_cast<uintptr_t>(each.original),
                   reinterpret_cast<uintptr_t>(each.replacement));
    }
  }
}

const link_map* library_of(const void* address) {
  Dl_info info;
  void* library = nullptr;
  dladdr1(address, &info, &library, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(library);
}

}  // namespace

void redirect(const std::vector<Redirect>& redirects) {
  const link_map *theirs = library_of(redirects[0].original), *ours = library_of(&kPageSize);
  for (const Redirect& each : redirects) {
    if (each.original != nullptr) redirect_symbol(each);
  }
  const PageMap page_map;
  for (const DataSegment& segment : data_segments()) {
    // This waits until the loader has finished with it, and keeps it from being unloaded.
    const char* path = segment.path.empty() ? nullptr : segment.path.c_str();
    void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    link_map* library = nullptr;
    if (handle == nullptr) continue;
    dlinfo(handle, RTLD_DI_LINKMAP, &library);
    if (library != theirs && library != ours && library->l_addr == segment.base) {
      for (const uintptr_t page : page_map.written_pages(segment.start, segment.end)) {
        redirect_addresses_in(page, redirects);
      }
    }
    dlclose(handle);
  }
}

}  // namespace marey
