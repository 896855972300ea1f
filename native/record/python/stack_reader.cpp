#include "record/python/stack_reader.h"

#include "record/python/modules.h"
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "record/interpreter/frame_layout.h"
#include "record/interpreter/names.h"

namespace marey {
namespace {

constexpr size_t kDeepestStack = 100'000;
constexpr size_t kMostThreads = 100'000;
constexpr size_t kMostKnownCodes = 20'000;
constexpr Py_ssize_t kLongestText = 4096;
constexpr int kGeneratorRereads = 8;

}  // namespace

StackReader::StackReader() : pid_(getpid()) {
  // Some container policies forbid process_vm_readv.
  if (pid_t copy; !read(reinterpret_cast<uintptr_t>(&pid_), &copy, sizeof copy)) {
    memory_file_.emplace("/proc/self/mem", O_RDONLY);
  }
}

bool StackReader::read(uintptr_t address, void* into, size_t size) {
  if (memory_file_) return memory_file_->read_at(into, size, address);
  const iovec local{into, size}, remote{reinterpret_cast<void*>(address), size};
  return process_vm_readv(pid_, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

bool StackReader::list_threads(std::vector<PythonThread>& threads) {
  threads.clear();
  pid_ =
      syscall(SYS_gettid);  // The process's own id reads nothing once its first thread has ended.
  auto address = reinterpret_cast<uintptr_t>(PyInterpreterState_ThreadHead(interpreter_));
  for (PyThreadState state; address != 0; address = reinterpret_cast<uintptr_t>(state.next)) {
    if (!read(address, &state, sizeof state) || state.interp != interpreter_ ||
        threads.size() == kMostThreads) {
      return false;
    }
    threads.push_back({address, state.id, static_cast<uint32_t>(state.native_thread_id)});
  }
  return true;
}

// Frames mostly lie side by side, so one page serves many and shows them at one moment.
bool StackReader::read_frame(uintptr_t address, char* frame) {
  const size_t size = marey_frame_layout.size;
  const uintptr_t page = address / kPage * kPage;
  if (address + size > page + kPage) return read(address, frame, size);
  if (page != page_address_ && !read(page, page_, kPage)) return false;
  page_address_ = page;
  std::memcpy(frame, page_ + (address - page), size);
  return true;
}

bool StackReader::read_stack(const PythonThread& thread, std::vector<FrameId>& stack,
                             bool names_modules) {
  const FrameLayout& layout = marey_frame_layout;
  stack.clear();
  page_address_ = 1;  // No page has this address.
  uintptr_t address;
#if PY_VERSION_HEX >= 0x030d0000
  if (!read(thread.state + offsetof(PyThreadState, current_frame), &address, 8)) return false;
#else
  if (!read(thread.state + offsetof(PyThreadState, cframe), &address, 8) ||
      !read(address + offsetof(_PyCFrame, current_frame), &address, 8)) {
    return false;
  }
#endif
  char frame[256];
  for (size_t depth = 0; address != 0; ++depth) {
    if (depth == kDeepestStack || address % 8 != 0 || !read_frame(address, frame)) return false;
    // A generator that has just yielded has no caller. Starting over would count against
    // generators, so wait for this one to be resumed.
    for (int tries = 0; frame[layout.owner] == layout.owned_by_generator &&
                        load<uintptr_t>(frame + layout.previous) == 0;
         ++tries) {
      if (tries == kGeneratorRereads || !read(address, frame, layout.size)) return false;
    }
    const uintptr_t own_address = std::exchange(address, load<uintptr_t>(frame + layout.previous));
    if (frame[layout.owner] >= layout.first_shim_owner) continue;
    const uintptr_t code = load<uintptr_t>(frame + layout.code) & ~uintptr_t{7};  // Tagged in 3.14.
    if (code == 0) {
      stack.clear();  // This frame has returned, and so has whatever it called.
    } else {
      stack.push_back({code, load<uintptr_t>(frame + layout.globals)});
      if (names_modules && code == reinterpret_cast<uintptr_t>(module_call_code.load())) {
        stack.back().module = read_first_argument(own_address);
      }
    }
  }
  std::reverse(stack.begin(), stack.end());
  return true;
}

uintptr_t StackReader::read_first_argument(uintptr_t frame) {
  uintptr_t address;
  PyCellObject cell;  // An argument that an inner function captures lies in one.
  if (!read(frame + marey_frame_layout.size, &address, 8)) return 0;
  address &= ~uintptr_t{7};
  if (!read(address, &cell, sizeof cell)) return 0;
  return cell.ob_base.ob_type == &PyCell_Type ? reinterpret_cast<uintptr_t>(cell.ob_ref) : address;
}

const FunctionName* StackReader::name_of_module(uintptr_t address) {
  PyObject module;
  PyHeapTypeObject type;
  std::string type_name;
  if (!read(address, &module, sizeof module) ||
      !read(reinterpret_cast<uintptr_t>(module.ob_type), &type, sizeof type) ||
      !(type.ht_type.tp_flags & Py_TPFLAGS_HEAPTYPE) || type.ht_type.tp_call == nullptr ||
      !read_text(type.ht_name, type_name)) {
    return nullptr;
  }
  const void* instance = reinterpret_cast<void*>(address);
  return &module_names_.emplace_back(FunctionName{
      Category::kSample, name_of_module_call(instance, module.ob_type, type_name.c_str())});
}

bool StackReader::is_unchanged(const PythonThread& thread) {
  PyThreadState state;
  return read(thread.state, &state, sizeof state) && state.id == thread.id &&
         state.native_thread_id == thread.tid;
}

bool StackReader::read_text(const void* pointer, std::string& text) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  PyASCIIObject header;
  if (!read(address, &header, sizeof header) || header.length < 0) return false;
  const int kind = header.state.kind;
  if (kind != 1 && kind != 2 && kind != 4) return false;
  if (header.state.compact) {
    if (header.ob_base.ob_type != &PyUnicode_Type) return false;
    address += header.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  } else if (!read(address + offsetof(PyUnicodeObject, data), &address, 8)) {
    return false;
  }
  const size_t length = std::min(header.length, kLongestText);
  std::vector<Py_UCS4> characters(length);
  if (length != 0 && !read(address, characters.data(), length * kind)) return false;
  append_utf8(text, kind, characters.data(), length);
  return true;
}

const FunctionName* StackReader::name_of(const FrameId& frame) {
  if (frame.module != 0) return name_of_module(frame.module);
  PyCodeObject code;
  if (!read(frame.code, &code, offsetof(PyCodeObject, co_qualname) + sizeof(void*)) ||
      code.ob_base.ob_base.ob_type != &PyCode_Type) {
    return nullptr;
  }
  KnownCode& known = known_[frame.code];
  if (known.file == code.co_filename && known.function == code.co_qualname &&
      known.line == code.co_firstlineno && known.globals == frame.globals) {
    return &known.name;
  }
  std::string file, function, text;
  if (!read_text(code.co_filename, file) || !read_text(code.co_qualname, function)) return nullptr;
  const Category category =
      describe_function(text, file, code.co_firstlineno, function, Category::kSample);
  known = {
      code.co_filename, code.co_qualname, frame.globals, code.co_firstlineno, {category, text}};
  return &known.name;
}

void StackReader::trim_names() {
  if (known_.size() > kMostKnownCodes) known_.clear();
  module_names_.clear();
}

}  // namespace marey
