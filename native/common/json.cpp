#include "common/json.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/format.h"

namespace marey {
namespace {

constexpr int kDeepest = 32;
constexpr std::string_view kReplacement = "\ufffd";

// The length of the character at the front, or 0 if it is not valid.
size_t character_length(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
  if (length == 0 || length > bytes.size()) return 0;
  uint32_t point = lead & 0x7f >> length;
  for (size_t index = 1; index < length; ++index) {
    if ((bytes[index] & 0xc0) != 0x80) return 0;
    point = point << 6 | (bytes[index] & 0x3f);
  }
  const bool overlong = point < (length == 3 ? 0x800u : length == 4 ? 0x10000u : 0x80u);
  return overlong || point > 0x10ffff || (point >= 0xd800 && point < 0xe000) ? 0 : length;
}

bool read_hex(const char* at, const char* end, uint32_t& unit) {
  return end - at >= 4 && std::from_chars(at, at + 4, unit, 16).ptr == at + 4;
}

void append_utf8(std::string& out, uint32_t point) {
  if (point >= 0xd800 && point < 0xe000) point = 0xfffd;
  const int extra = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  out += static_cast<char>("\0\xc0\xe0\xf0"[extra] | point >> 6 * extra);
  for (int rest = extra; rest-- > 0;) out += static_cast<char>(0x80 | (point >> 6 * rest & 63));
}

template <class Number>
std::string_view append_number(std::string& out, Number number) {
  char digits[32];
  const size_t length = std::to_chars(digits, digits + sizeof digits, number).ptr - digits;
  out.append(digits, length);
  return std::string_view(out).substr(out.size() - length);
}

void append_float(std::string& out, double number) {
  if (!std::isfinite(number)) {  // JSON has no such numbers.
    out += std::isnan(number) ? "\"nan\"" : number > 0 ? "\"inf\"" : "\"-inf\"";
  } else if (append_number(out, number).find_first_of(".e") == std::string_view::npos) {
    out += ".0";
  }
}

bool take(std::string_view& in, size_t count, std::string_view& taken) {
  if (in.size() < count) return false;
  taken = in.substr(0, count);
  in.remove_prefix(count);
  return true;
}

bool starts_with(std::string_view in, ValueTag tag) {
  return !in.empty() && in[0] == static_cast<char>(tag);
}

bool append_value(std::string& out, std::string_view& in, int depth);

bool append_items(std::string& out, std::string_view& in, int depth, bool is_map) {
  out += is_map ? '{' : '[';
  for (bool first = true; !starts_with(in, ValueTag::kClose); first = false) {
    if (!first) out += ',';
    if (is_map && !(starts_with(in, ValueTag::kText) && append_value(out, in, depth))) return false;
    if (is_map) out += ':';
    if (!append_value(out, in, depth + 1)) return false;
  }
  in.remove_prefix(1);
  out += is_map ? '}' : ']';
  return true;
}

bool append_value(std::string& out, std::string_view& in, int depth) {
  std::string_view part;
  if (depth > kDeepest || !take(in, 1, part)) return false;
  switch (const auto tag = static_cast<ValueTag>(part[0])) {
    case ValueTag::kNull:
    case ValueTag::kTrue:
    case ValueTag::kFalse:
      out += tag == ValueTag::kNull ? "null" : tag == ValueTag::kTrue ? "true" : "false";
      return true;
    case ValueTag::kInteger:
      if (!take(in, 8, part)) return false;
      append_number(out, load<int64_t>(part.data()));
      return true;
    case ValueTag::kFloat:
      if (!take(in, 8, part)) return false;
      append_float(out, load<double>(part.data()));
      return true;
    case ValueTag::kText:
      if (!take(in, 2, part) || !take(in, load<uint16_t>(part.data()), part)) return false;
      append_json_string(out, part);
      return true;
    case ValueTag::kList:
    case ValueTag::kMap:
      return append_items(out, in, depth, tag == ValueTag::kMap);
    default:
      return false;
  }
}

}  // namespace

void append_json_string(std::string& out, std::string_view bytes) {
  out += '"';
  const auto is_plain = [](char byte) {
    return byte >= 0x20 && byte < 0x7f && byte != '"' && byte != '\\';
  };
  const size_t plain = std::find_if_not(bytes.begin(), bytes.end(), is_plain) - bytes.begin();
  out.append(bytes.data(), plain);
  bytes.remove_prefix(plain);
  while (!bytes.empty()) {
    const size_t length = character_length(bytes);
    const auto first = static_cast<uint8_t>(bytes[0]);
    if (length == 0) {
      out += kReplacement;
    } else if (first < 0x20) {
      out.append("\\u00").append(1, "01"[first >> 4]).append(1, "0123456789abcdef"[first & 15]);
    } else {
      if (first == '"' || first == '\\') out += '\\';
      out.append(bytes.data(), length);
    }
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  out += '"';
}

bool append_unescaped(std::string& out, const char*& at, const char* end) {
  if (at == end) return false;
  if (const size_t known = std::string_view("\"\\/bfnrt").find(*at); known != std::string::npos) {
    out += "\"\\/\b\f\n\r\t"[known];
    ++at;
    return true;
  }
  uint32_t unit = 0, low = 0;
  if (*at != 'u' || !read_hex(at + 1, end, unit)) return false;
  at += 5;
  const bool is_pair = unit >> 10 == 0x36 && end - at >= 6 && at[0] == '\\' && at[1] == 'u' &&
                       read_hex(at + 2, end, low) && low >> 10 == 0x37;
  append_utf8(out, is_pair ? 0x10000 + ((unit & 1023) << 10 | (low & 1023)) : unit);
  at += is_pair ? 6 : 0;
  return true;
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t length = character_length(bytes);
    text += length == 0 ? kReplacement : bytes.substr(0, length);
    bytes.remove_prefix(std::max<size_t>(length, 1));
  }
  return text;
}

JsonObject::Entry& JsonObject::next_entry() {
  if (count_ == entries_.size()) entries_.emplace_back();
  Entry& entry = entries_[count_];
  entry.key.clear();
  entry.value.clear();
  return entry;
}

void JsonObject::add_encoded(std::string_view encoded) {
  while (starts_with(encoded, ValueTag::kText)) {
    Entry& entry = next_entry();
    if (!append_value(entry.key, encoded, 0) || !append_value(entry.value, encoded, 0)) return;
    const auto end = entries_.begin() + count_;
    const auto same = std::find_if(entries_.begin(), end,
                                   [&](const Entry& earlier) { return earlier.key == entry.key; });
    if (same == end) {
      ++count_;
    } else {
      same->value.swap(entry.value);
    }
  }
}

std::string& JsonObject::new_value(std::string_view plain_key) {
  Entry& entry = next_entry();
  entry.key.append(1, '"').append(plain_key).append(1, '"');
  ++count_;
  return entry.value;
}

void JsonObject::add(std::string_view plain_key, int64_t value) {
  append_number(new_value(plain_key), value);
}

void JsonObject::add(std::string_view plain_key, std::string_view text) {
  append_json_string(new_value(plain_key), text);
}

void JsonObject::add_float(std::string_view plain_key, double value) {
  append_float(new_value(plain_key), value);
}

void JsonObject::add_triple(std::string_view plain_key, int64_t x, int64_t y, int64_t z) {
  std::string& out = new_value(plain_key);
  for (const int64_t value : {x, y, z}) append_number(out += out.empty() ? '[' : ',', value);
  out += ']';
}

void JsonObject::remove(std::string_view plain_key) {
  const auto end = entries_.begin() + count_;
  const auto found = std::find_if(entries_.begin(), end, [&](const Entry& entry) {
    return std::string_view(entry.key).substr(1, entry.key.size() - 2) == plain_key;
  });
  if (found == end) return;
  std::rotate(found, found + 1, end);
  --count_;
}

std::string_view JsonObject::text(std::string_view members) {
  text_.assign(1, '{').append(members);
  for (size_t index = 0; index < count_; ++index) {
    text_.append(text_.size() == 1 ? "" : ",").append(entries_[index].key).append(1, ':');
    text_ += entries_[index].value;
  }
  return text_ += '}';
}

}  // namespace marey
