#include "common/json_members.h"

#include <algorithm>

#include "common/json.h"

namespace marey {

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

std::string_view unquoted(std::string_view json, std::string& buffer) {
  const std::string_view text = json.size() < 2 ? json : json.substr(1, json.size() - 2);
  if (text.find('\\') == text.npos) return text;
  buffer.clear();
  for (const char *at = text.data(), *end = at + text.size(); at < end;) {
    if (const char byte = *at++; byte != '\\' || !append_unescaped(buffer, at, end)) buffer += byte;
  }
  return buffer;
}

}  // namespace marey
