// Reads the rows of an Arrow stream, and hands what is made of them to Python.
#pragma once

#include <Python.h>

#include <string_view>

#include "common/arrow.h"
#include "common/columns.h"
#include "common/format.h"

namespace marey {

// Small enough to stay in the cache. Building whole batches as text costs more in page faults than
// in formatting.
constexpr size_t kPieceSize = 96 << 10;

template <class Node>
struct Owned : Node {
  Owned() : Node{} {}
  ~Owned() {
    if (this->release != nullptr) this->release(this);
  }
};

inline std::string_view text_at(const ArrowArray& column, int64_t row) {
  const TextView& view = static_cast<const TextView*>(column.buffers[1])[row];
  if (view.length <= sizeof view.rest) return {view.rest, view.length};
  const auto* data = static_cast<const char*>(column.buffers[2 + load<uint32_t>(view.rest + 4)]);
  return {data + load<uint32_t>(view.rest + 8), view.length};
}

inline bool is_integer(char format) { return format == 'i' || format == 'u'; }

// Whether there is a column without nulls for each format: of integers, or else of text.
inline bool matches(const ArrowSchema& schema, const ArrowArray& rows, std::string_view formats) {
  if (schema.child_count != static_cast<int64_t>(formats.size())) return false;
  for (size_t index = 0; index < formats.size(); ++index) {
    const std::string_view type = schema.children[index]->format;
    if (type != (is_integer(formats[index]) ? "l" : "vu") || rows.children[index]->null_count > 0)
      return false;
  }
  return true;
}

inline bool hand_over(std::string_view piece, PyObject* write) {
  PyObject* result = PyObject_CallFunction(write, "y#", piece.data(), piece.size());
  Py_XDECREF(result);
  return result != nullptr;
}

}  // namespace marey
