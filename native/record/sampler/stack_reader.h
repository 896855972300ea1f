// Reads other threads' Python stacks without the GIL. A stack is whole only if it stood still.
#pragma once

#include <Python.h>

#include <vector>

namespace marey {

struct Frame {
  uintptr_t code;
  uintptr_t globals;  // Tells apart code objects that got one address in turn, as modules do.
  uintptr_t instruction;
  uintptr_t module = 0;  // The nn.Module that this frame calls, if those are being named.

  bool is_same_call(const Frame& other) const {
    return code == other.code && globals == other.globals && module == other.module;
  }
  bool operator==(const Frame& other) const {
    return is_same_call(other) && instruction == other.instruction;
  }
};

struct PythonThread {
  uintptr_t state;
  uint64_t id;  // Rises with each new thread state.
  uint32_t tid;
};

// Finds the threads whose id is above `known_id`, newest first, and raises it past those that have
// started. Returns false if the list changed meanwhile.
bool list_new_threads(PyInterpreterState* interpreter, uint64_t& known_id,
                      std::vector<PythonThread>& threads);

class StackReader {
 public:
  enum class Outcome { kRead, kFailed, kThreadGone };

  // Outermost frame first.
  Outcome read(const PythonThread& thread, std::vector<Frame>& stack, bool names_modules);

 private:
  bool read_frames(uintptr_t address, std::vector<Frame>& stack, bool names_modules);
  bool read_frame(uintptr_t address, char* frame);

  static constexpr size_t kPage = 4096;

  uintptr_t page_address_ = 0;
  char page_[kPage];
};

}  // namespace marey
