// Turns recorded text and arguments into valid UTF-8 and JSON, whatever the bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace marey {

// Replaces each invalid byte with U+FFFD.
std::string valid_utf8(std::string_view bytes);

void append_json_string(std::string& out, std::string_view bytes);

// Decodes and passes the JSON escape whose backslash lies just before `at`, if it is a valid one.
bool append_unescaped(std::string& out, const char*& at, const char* end);

// Collects one event's arguments. A repeated key keeps its last value.
class JsonObject {
 public:
  void clear() { count_ = 0; }
  void add_encoded(std::string_view encoded);
  void add(std::string_view plain_key, int64_t value);
  void add(std::string_view plain_key, std::string_view text);
  void add_float(std::string_view plain_key, double value);
  void add_triple(std::string_view plain_key, int64_t x, int64_t y, int64_t z);
  void remove(std::string_view plain_key);
  // `members` is JSON to put first. Valid until the next call.
  std::string_view text(std::string_view members);

 private:
  struct Entry {
    std::string key, value;
  };

  Entry& next_entry();
  std::string& new_value(std::string_view plain_key);

  std::vector<Entry> entries_;  // Reused, so that events cost no allocation.
  size_t count_ = 0;
  std::string text_;
};

}  // namespace marey
