#include "record/sampler/memory.h"

#include "record/interpreter/names.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace marey {
namespace {

constexpr Py_ssize_t kLongestText = 4096;

// Some container policies forbid process_vm_readv.
std::atomic<bool> needs_memory_file{false};

}  // namespace

void check_memory_access() {
  int original = 0, copy;
  const iovec local{&copy, sizeof copy}, remote{&original, sizeof original};
  if (process_vm_readv(syscall(SYS_gettid), &local, 1, &remote, 1, 0) > 0) return;
  File("/proc/self/mem", O_RDONLY);
  needs_memory_file = true;
}

bool read_memory(uintptr_t address, void* into, size_t size) {
  if (needs_memory_file) {
    try {
      thread_local File file("/proc/self/mem", O_RDONLY);
      return file.read_at(into, size, address);
    } catch (const std::system_error&) {
      return false;
    }
  }
  // The process's own id reads nothing once its first thread has ended.
  thread_local const pid_t tid = syscall(SYS_gettid);
  const iovec local{into, size}, remote{reinterpret_cast<void*>(address), size};
  return process_vm_readv(tid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

bool read_python_text(const void* pointer, std::string& text) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  PyASCIIObject header;
  if (!read_memory(pointer, header) || header.length < 0) return false;
  const int kind = header.state.kind;
  if (kind != 1 && kind != 2 && kind != 4) return false;
  if (header.state.compact) {
    if (header.ob_base.ob_type != &PyUnicode_Type) return false;
    address += header.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  } else if (!read_memory(address + offsetof(PyUnicodeObject, data), &address, 8)) {
    return false;
  }
  const size_t length = std::min(header.length, kLongestText);
  std::vector<Py_UCS4> characters(length);
  if (length != 0 && !read_memory(address, characters.data(), length * kind)) return false;
  append_utf8(text, kind, characters.data(), length);
  return true;
}

}  // namespace marey
