// Reads other threads' Python stacks while they run, without the GIL.
//
// Any pointer may go stale at any moment, so every read goes through the kernel, which turns a bad
// address into an error instead of a crash.
#pragma once

#include <Python.h>

#include <deque>

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "common/format.h"
#include "record/core/file.h"

namespace marey {

struct FrameId {
  uintptr_t code;
  uintptr_t globals;     // Tells apart code objects that got one address in turn, as modules do.
  uintptr_t module = 0;  // The nn.Module that this frame calls, if those are being named.

  bool operator==(const FrameId& other) const {
    return code == other.code && globals == other.globals && module == other.module;
  }
};

struct FunctionName {
  Category category;
  std::string text;
};

struct PythonThread {
  uintptr_t state;
  uint64_t id;
  uint32_t tid;
};

class StackReader {
 public:
  // Throws std::system_error if the system does not let the process read its own memory.
  StackReader();

  // Each of these returns false if what it read changed meanwhile.
  bool list_threads(std::vector<PythonThread>& threads);
  // Outermost frame first.
  bool read_stack(const PythonThread& thread, std::vector<FrameId>& stack, bool names_modules);
  bool is_unchanged(const PythonThread& thread);
  // Null on failure. Valid until `trim_names`.
  const FunctionName* name_of(const FrameId& frame);
  void trim_names();

 private:
  struct KnownCode {
    const void* file;
    const void* function;
    uintptr_t globals;
    int line;
    FunctionName name;
  };

  bool read(uintptr_t address, void* into, size_t size);
  bool read_frame(uintptr_t address, char* frame);
  uintptr_t read_first_argument(uintptr_t frame);
  const FunctionName* name_of_module(uintptr_t address);
  bool read_text(const void* address, std::string& text);

  static constexpr size_t kPage = 4096;

  PyInterpreterState* interpreter_ = PyInterpreterState_Main();
  pid_t pid_;
  std::optional<File> memory_file_;
  uintptr_t page_address_ = 0;
  char page_[kPage];
  std::unordered_map<uintptr_t, KnownCode> known_;
  std::deque<FunctionName> module_names_;
};

}  // namespace marey
