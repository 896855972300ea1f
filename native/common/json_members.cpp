#include "write/json_members.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

namespace marey {
namespace {

constexpr uint32_t kReplacementCode = 0xfffd;

uint32_t code_unit_at(std::string_view text, size_t at) {
  uint32_t unit = kReplacementCode;
  if (at + 6 <= text.size() && text.substr(at, 2) == "\\u")
    std::from_chars(text.data() + at + 2, text.data() + at + 6, unit, 16);
  return unit;
}

void append_utf8(std::string& out, uint32_t code) {
  const int tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr uint32_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
  out += static_cast<char>(kLeads[tail] | code >> 6 * tail);
  for (int left = tail - 1; left >= 0; --left)
    out += static_cast<char>(0x80 | (code >> 6 * left & 0x3f));
}

}  // namespace

std::string_view JsonMembers::take_value() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n,:"), rest_.size()));
  size_t end = 0;
  int depth = 0;
  for (bool is_in_string = false; end < rest_.size(); ++end) {
    const char letter = rest_[end];
    if (is_in_string) {
      end += letter == '\\';
      is_in_string = letter != '"';
    } else if (letter == '"') {
      is_in_string = true;
    } else if (letter == '[' || letter == '{') {
      ++depth;
    } else if (depth > 0) {
      depth -= letter == ']' || letter == '}';
    } else if (letter == ',' || letter == ':' || letter == '}' || letter == ' ') {
      break;
    }
  }
  const std::string_view value = rest_.substr(0, end);
  rest_.remove_prefix(value.size());
  return value;
}

bool JsonMembers::next(std::string_view& key, std::string_view& value) {
  key = take_value();
  value = take_value();
  return !key.empty() && !value.empty();
}

std::string_view unquoted(std::string_view json, std::string& room) {
  const std::string_view text = json.size() < 2 ? json : json.substr(1, json.size() - 2);
  if (text.find('\\') == text.npos) return text;
  room.clear();
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\\' || at + 1 == text.size()) {
      room += text[at];
    } else if (text[at + 1] != 'u') {
      const size_t known = std::string_view("bfnrt").find(text[++at]);
      room += known == text.npos ? text[at] : "\b\f\n\r\t"[known];
    } else {
      uint32_t code = code_unit_at(text, at);
      at += 5;
      if (const uint32_t low = code_unit_at(text, at + 1);
          code >> 10 == 0x36 && low >> 10 == 0x37) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        at += 6;
      }
      append_utf8(room, code >> 11 == 0x1b ? kReplacementCode : code);
    }
  }
  return room;
}

}  // namespace marey
