#include "write/packet_writer.h"

#include <charconv>
#include <unordered_map>

#include "common/arrow_rows.h"
#include "common/json_members.h"
#include "common/varint.h"

namespace marey {
namespace {

// The numbers of fields in Perfetto's schema, by message.
constexpr int kPacket = 1;
namespace packet {
constexpr int kTime = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13;
}
namespace event {
constexpr int kCategory = 3, kAnnotation = 4, kType = 9, kName = 10, kTrack = 11, kValue = 44,
              kFlow = 47;
}
namespace annotation {
constexpr int kName = 1, kBool = 2, kUnsigned = 3, kInteger = 4, kDouble = 5, kText = 6;
}
namespace interned {
constexpr int kCategories = 1, kNames = 2, kAnnotationNames = 3, kId = 1, kText = 2;
}
constexpr int kEnd = 2, kCounter = 4;
constexpr int kResetsTables = 1, kNeedsTables = 2;

class Message {
 public:
  void add_integer(int field, uint64_t value) {
    add_varint(bytes, field << 3);
    add_varint(bytes, value);
  }

  void add_fixed(int field, uint64_t bits) {
    add_varint(bytes, field << 3 | 1);
    for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(bits >> shift);
  }

  void add_double(int field, double value) {
    add_fixed(field, load<uint64_t>(reinterpret_cast<const char*>(&value)));
  }

  void add_text(int field, std::string_view text) {
    add_varint(bytes, field << 3 | 2);
    add_varint(bytes, text.size());
    bytes += text;
  }

  // Leaves `inner` empty, for its next use.
  void move_in(int field, Message& inner) {
    add_text(field, inner.bytes);
    inner.bytes.clear();
  }

  std::string bytes;
};

template <class Integer>
bool parse(std::string_view text, Integer& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

// Python's parser, since C's follows the locale.
bool parse(std::string_view text, double& number) {
  number = PyOS_string_to_double(std::string(text).c_str(), nullptr, nullptr);
  if (PyErr_Occurred() == nullptr) return true;
  PyErr_Clear();
  return false;
}

struct Row {
  int64_t time, type, track;
  std::string_view name, category, args, flows;
};
constexpr char kFormats[] = "iiissss";

Row row_at(const ArrowArray& rows, int64_t row) {
  const auto integer = [&](int index) {
    const ArrowArray& column = *rows.children[index];
    return static_cast<const int64_t*>(column.buffers[1])[row + column.offset];
  };
  const auto text = [&](int index) {
    return text_at(*rows.children[index], row + rows.children[index]->offset);
  };
  return {integer(0), integer(1), integer(2), text(3), text(4), text(5), text(6)};
}

class Encoder {
 public:
  void add(const Row& row) {
    event_.add_integer(event::kType, row.type);
    event_.add_integer(event::kTrack, row.track);
    if (double value; row.type == kCounter) {
      event_.add_double(event::kValue, parse(row.args, value) ? value : 0);
    } else if (row.type != kEnd) {
      describe(row);
    }
    packet_.add_integer(packet::kTime, row.time);
    packet_.add_integer(packet::kSequence, 1);
    packet_.add_integer(packet::kFlags, is_first_ ? kResetsTables | kNeedsTables : kNeedsTables);
    is_first_ = false;
    if (!new_names_.bytes.empty()) packet_.move_in(packet::kInterned, new_names_);
    packet_.move_in(packet::kEvent, event_);
    trace.move_in(kPacket, packet_);
  }

  Message trace;

 private:
  void describe(const Row& row) {
    event_.add_integer(event::kName, intern(interned::kNames, row.name));
    if (!row.category.empty())
      event_.add_integer(event::kCategory, intern(interned::kCategories, row.category));
    JsonMembers members(row.args);
    for (std::string_view key, value; members.next(key, value);) annotate(key, value);
    for (std::string_view rest = row.flows; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      if (uint64_t id; parse(word, id)) event_.add_fixed(event::kFlow, id);
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    }
  }

  void annotate(std::string_view key, std::string_view value) {
    const std::string_view name = unquoted(key, buffer_);
    annotation_.add_integer(annotation::kName,
                            intern(interned::kAnnotationNames, name.empty() ? key : name));
    if (value[0] == '"') {
      annotation_.add_text(annotation::kText, unquoted(value, buffer_));
    } else if (value == "true" || value == "false") {
      annotation_.add_integer(annotation::kBool, value == "true");
    } else if (int64_t number; parse(value, number)) {
      annotation_.add_integer(annotation::kInteger, number);
    } else if (uint64_t large; parse(value, large)) {
      annotation_.add_integer(annotation::kUnsigned, large);
    } else if (double real; value[0] <= '9' && parse(value, real)) {
      annotation_.add_double(annotation::kDouble, real);
    } else {  // A shape reads better whole than as a row for each of its numbers.
      annotation_.add_text(annotation::kText, value);
    }
    event_.move_in(event::kAnnotation, annotation_);
  }

  uint64_t intern(int table, std::string_view text) {
    auto& ids = tables_[table];
    const auto [entry, is_new] = ids.try_emplace(key_.assign(text), ids.size() + 1);
    if (is_new) {
      entry_.add_integer(interned::kId, entry->second);
      entry_.add_text(interned::kText, text);
      new_names_.move_in(table, entry_);
    }
    return entry->second;
  }

  std::unordered_map<std::string, uint64_t> tables_[interned::kAnnotationNames + 1];
  bool is_first_ = true;
  // Reused, so that events cost no allocation.
  Message packet_, event_, annotation_, new_names_, entry_;
  std::string key_, buffer_;
};

}  // namespace

PyObject* write_packets(PyObject*, PyObject* args) {
  PyObject *capsule, *write;
  if (!PyArg_ParseTuple(args, "OO", &capsule, &write)) return nullptr;
  Encoder encoder;
  std::string& bytes = encoder.trace.bytes;
  const auto encode = [&](const ArrowArray& rows) {
    for (int64_t row = rows.offset; row < rows.offset + rows.length; ++row) {
      encoder.add(row_at(rows, row));
      if (bytes.size() < kPieceSize) continue;
      if (!hand_over(bytes, write)) return false;
      bytes.clear();
    }
    return true;
  };
  if (!for_each_batch(capsule, kFormats, encode) || !hand_over(bytes, write)) return nullptr;
  Py_RETURN_NONE;
}

}  // namespace marey
