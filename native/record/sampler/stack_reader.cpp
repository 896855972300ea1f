#include "record/sampler/stack_reader.h"

#include <algorithm>
#include <utility>

#include "record/interpreter/frame_layout.h"
#include "record/interpreter/modules.h"
#include "record/sampler/memory.h"

namespace marey {
namespace {

constexpr size_t kDeepestStack = 100'000;
constexpr size_t kMostThreads = 100'000;
constexpr uintptr_t kUntagged = ~uintptr_t{7};  // References are tagged in 3.14.

uintptr_t read_first_argument(uintptr_t frame) {
  uintptr_t address;
  PyCellObject cell;  // An argument that an inner function captures lies in one.
  if (!read_memory(frame + marey_frame_layout.size, &address, 8)) return 0;
  address &= kUntagged;
  if (!read_memory(address, &cell, sizeof cell)) return 0;
  return cell.ob_base.ob_type == &PyCell_Type ? reinterpret_cast<uintptr_t>(cell.ob_ref) : address;
}

}  // namespace

bool list_new_threads(PyInterpreterState* interpreter, uint64_t& known_id,
                      std::vector<PythonThread>& threads) {
  threads.clear();
  const PyThreadState* address = PyInterpreterState_ThreadHead(interpreter);
  uint64_t highest_id = known_id, lowest_waiting_id = UINT64_MAX;
  size_t count = 0;
  for (PyThreadState state; address != nullptr; address = state.next) {
    if (!read_memory(address, state) || state.interp != interpreter || ++count == kMostThreads) {
      return false;
    }
    if (state.id <= known_id) break;
    highest_id = std::max(highest_id, state.id);
    // Until it has started it shows no id, or on 3.11 its creator's.
    if (state.native_thread_id == 0 || (PY_VERSION_HEX < 0x030c0000 && !state.gilstate_counter)) {
      lowest_waiting_id = state.id;
    } else {
      threads.push_back({reinterpret_cast<uintptr_t>(address), state.id,
                         static_cast<uint32_t>(state.native_thread_id)});
    }
  }
  known_id = std::min(highest_id, lowest_waiting_id - 1);
  return true;
}

StackReader::Outcome StackReader::read(const PythonThread& thread, std::vector<Frame>& stack,
                                       bool names_modules) {
  stack.clear();
  PyThreadState state;
  if (!read_memory(thread.state, &state, sizeof state) || state.id != thread.id) {
    return Outcome::kThreadGone;
  }
#if PY_VERSION_HEX >= 0x030d0000
  const auto innermost = reinterpret_cast<uintptr_t>(state.current_frame);
#else
  _PyCFrame call;
  if (!read_memory(state.cframe, call)) return Outcome::kFailed;
  const auto innermost = reinterpret_cast<uintptr_t>(call.current_frame);
#endif
  return read_frames(innermost, stack, names_modules) ? Outcome::kRead : Outcome::kFailed;
}

// Frames mostly lie side by side, so one page serves many.
bool StackReader::read_frame(uintptr_t address, char* frame) {
  const size_t size = marey_frame_layout.size;
  const uintptr_t page = address / kPage * kPage;
  const bool is_in_last_page = page == page_address_;
  if (address + size > page + kPage) return read_memory(address, frame, size);
  if (!is_in_last_page && !read_memory(page, page_, kPage)) return false;
  page_address_ = page;
  std::memcpy(frame, page_ + (address - page), size);
  return true;
}

bool StackReader::read_frames(uintptr_t address, std::vector<Frame>& stack, bool names_modules) {
  const FrameLayout& layout = marey_frame_layout;
  page_address_ = 1;  // No page has this address.
  char frame[256];
  for (size_t depth = 0; address != 0; ++depth) {
    if (depth == kDeepestStack || address % 8 != 0 || !read_frame(address, frame)) return false;
    const uintptr_t own_address = std::exchange(address, load<uintptr_t>(frame + layout.previous));
    // A generator has no caller for the few instructions in which it is being entered or left.
    if (address == 0 && frame[layout.owner] == layout.owned_by_generator) return false;
    if (frame[layout.owner] >= layout.first_shim_owner) continue;
    const uintptr_t code = load<uintptr_t>(frame + layout.code) & kUntagged;
    if (code == 0) {
      stack.clear();  // This frame has returned, and so has whatever it called.
      continue;
    }
    stack.push_back({code, load<uintptr_t>(frame + layout.globals),
                     load<uintptr_t>(frame + layout.instruction)});
    if (names_modules && code == reinterpret_cast<uintptr_t>(module_call_code.load())) {
      stack.back().module = read_first_argument(own_address);
    }
  }
  std::reverse(stack.begin(), stack.end());
  return true;
}

}  // namespace marey
