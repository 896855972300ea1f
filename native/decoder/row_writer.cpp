#include "decoder/row_writer.h"

#include <charconv>

#include "decoder/arrow.h"
#include "decoder/columns.h"
#include "decoder/json.h"
#include "format.h"

namespace marey {
namespace {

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

std::string_view text_at(const ArrowArray& column, int64_t row) {
  const TextView& view = static_cast<const TextView*>(column.buffers[1])[row];
  if (view.length <= sizeof view.rest) return {view.rest, view.length};
  const auto* data = static_cast<const char*>(column.buffers[2 + load<uint32_t>(view.rest + 4)]);
  return {data + load<uint32_t>(view.rest + 8), view.length};
}

void append_integer(std::string& out, int64_t number, bool is_nanoseconds) {
  char digits[32];
  char* end = digits;
  if (number < 0) *end++ = '-';
  const uint64_t size = number < 0 ? -static_cast<uint64_t>(number) : number;
  end = std::to_chars(end, end + 20, is_nanoseconds ? size / 1000 : size).ptr;
  if (is_nanoseconds) {
    *end++ = '.';
    for (const int place : {100, 10, 1}) *end++ = static_cast<char>('0' + size / place % 10);
  }
  out.append(digits, end - digits);
}

bool is_integer(char format) { return format == 'i' || format == 'u'; }

void append_cell(std::string& out, char format, const ArrowArray& column, int64_t row) {
  if (is_integer(format)) {
    return append_integer(out, static_cast<const int64_t*>(column.buffers[1])[row], format == 'u');
  }
  const std::string_view text = text_at(column, row);
  if (format == 's') return append_json_string(out, text);
  if (format == 'r') out += text;
  if (format == 'm' && text.size() > 2) out.append(1, ',').append(text.substr(1, text.size() - 2));
}

bool matches(const ArrowSchema& schema, const ArrowArray& rows, std::string_view formats) {
  if (schema.child_count != static_cast<int64_t>(formats.size())) return false;
  for (size_t index = 0; index < formats.size(); ++index) {
    const std::string_view type = schema.children[index]->format;
    if (type != (is_integer(formats[index]) ? "l" : "vu") || rows.children[index]->null_count > 0)
      return false;
  }
  return true;
}

bool flush(std::string& text, PyObject* write) {
  PyObject* result = PyObject_CallFunction(write, "y#", text.data(), text.size());
  Py_XDECREF(result);
  text.clear();
  return result != nullptr;
}

}  // namespace

PyObject* write_rows(PyObject*, PyObject* args) {
  PyObject *capsule, *list, *write;
  const char* letters;
  if (!PyArg_ParseTuple(args, "OO!sO", &capsule, &PyList_Type, &list, &letters, &write))
    return nullptr;
  auto* stream =
      static_cast<ArrowArrayStream*>(PyCapsule_GetPointer(capsule, "arrow_array_stream"));
  if (stream == nullptr) return nullptr;
  const std::string_view formats = letters;
  std::vector<std::string> literals;
  for (size_t index = 0; index <= formats.size(); ++index) {
    PyObject* item = PyList_GetItem(list, index);
    const char* literal = item == nullptr ? nullptr : PyUnicode_AsUTF8(item);
    if (literal == nullptr) return nullptr;
    literals.emplace_back(literal);
  }

  std::string text;
  Owned<ArrowSchema> schema;
  for (bool is_readable = stream->get_schema(stream, &schema) == 0;;) {
    Owned<ArrowArray> rows;
    is_readable = is_readable && stream->get_next(stream, &rows) == 0;
    if (is_readable && rows.release == nullptr) break;
    if (!is_readable || !matches(schema, rows, formats)) {
      return PyErr_Format(PyExc_TypeError, "the columns do not fit the formats %s", letters);
    }
    for (int64_t row = rows.offset; row < rows.offset + rows.length; ++row) {
      for (size_t index = 0; index < formats.size(); ++index) {
        const ArrowArray& column = *rows.children[index];
        append_cell(text += literals[index], formats[index], column, row + column.offset);
      }
      text += literals.back();
      if (text.size() >= kPieceSize && !flush(text, write)) return nullptr;
    }
  }
  if (!flush(text, write)) return nullptr;
  Py_RETURN_NONE;
}

}  // namespace marey
