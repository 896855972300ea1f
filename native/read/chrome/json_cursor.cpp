#include "read/chrome/json_cursor.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "common/json.h"

namespace marey::chrome {
namespace {

constexpr size_t kLongestUnescaped = 2 << 20;
constexpr size_t kLongestKey = 200;

bool is_json_number(std::string_view word) {
  size_t at = word[0] == '-';
  const auto digits = [&] {
    const size_t first = at;
    while (at < word.size() && is_digit(word[at])) ++at;
    return at > first;
  };
  const auto next_is = [&](char one, char other) {
    return at < word.size() && (word[at] == one || word[at] == other) && ++at;
  };
  if (!next_is('0', '0') && !digits()) return false;
  if (next_is('.', '.') && !digits()) return false;
  if (next_is('e', 'E') && (next_is('+', '-'), !digits())) return false;
  return at == word.size();
}

// Digits and a point, few enough to need neither rounding nor more than 64 bits.
bool parse_short(std::string_view text, int shift, int64_t& value) {
  constexpr size_t kMostDigits = 19;
  uint64_t digits = 0;
  size_t at = 0;
  for (; at < text.size() && is_digit(text[at]); ++at) digits = digits * 10 + (text[at] - '0');
  if (at == 0 || at + shift > kMostDigits) return false;
  at += at < text.size() && text[at] == '.';
  for (; shift > 0; --shift) {
    digits = digits * 10 + (at < text.size() && is_digit(text[at]) ? text[at++] - '0' : 0);
  }
  if (at != text.size() || digits >> 62 != 0) return false;
  value = static_cast<int64_t>(digits);
  return true;
}

}  // namespace

bool Cursor::read_escaped(const char* start, std::string& buffer) {
  buffer.clear();
  bool has_controls = false;
  for (const char* at = start; at < end_;) {
    const char byte = *at++;
    if (byte == '"') {
      at_ = at;
      has_repaired_ |= has_controls;
      return true;
    }
    if (byte != '\\') {
      has_controls |= static_cast<uint8_t>(byte) < ' ';
      buffer += byte;
      continue;
    }
    if (at == end_) break;
    if (!append_unescaped(buffer, at, end_)) {
      ran_out_ |= end_ - at < 5;
      return false;
    }
  }
  ran_out_ = true;
  return false;
}

// A quote ends a string only if what follows is what would follow a string.
bool Cursor::can_end_string(const char* after_quote, Place place) {
  Cursor ahead({after_quote, static_cast<size_t>(end_ - after_quote)}, false);
  const auto is_among = [&](std::string_view bytes) {
    const int next = ahead.peek();
    return next < 0 || bytes.find(static_cast<char>(next)) != std::string_view::npos;
  };
  const auto is_key = [&] {
    if (!ahead.take('"')) return false;
    const size_t reach = std::min<size_t>(end_ - ahead.at_, kLongestKey);
    const void* quote = std::memchr(ahead.at_, '"', reach);
    ahead.ran_out_ |= quote == nullptr && reach < kLongestKey;
    return quote != nullptr && (ahead.at_ = static_cast<const char*>(quote) + 1, ahead.take(':'));
  };
  const char closer = place == kMember ? '}' : ']';
  const bool has_comma = ahead.take(',');
  bool can_end;
  if (ahead.take(closer)) {
    can_end = ahead.take(',') ? is_among("{[]}") || is_key() : is_among("]}{");
  } else {
    can_end = has_comma && (place == kMember ? is_key() : is_among("\"[{-0123456789"));
  }
  ran_out_ |= ahead.ran_out_;
  return can_end;
}

bool Cursor::read_unescaped(const char* start, Place place, std::string& buffer) {
  const char* limit = start + std::min<size_t>(end_ - start, kLongestUnescaped);
  for (const char* at = start; (at = std::find(at, limit, '"')) != limit; ++at) {
    if (!can_end_string(at + 1, place)) continue;
    buffer.assign(start, at);
    at_ = at + 1;
    return has_repaired_ = true;
  }
  ran_out_ |= limit == end_;
  return false;
}

bool Cursor::read_odd_string(Place place, std::string_view& text, std::string& buffer) {
  const char* start = at_;
  const bool is_doubted = is_lenient_ && place != kKey;
  if (!read_escaped(start, buffer) || (is_doubted && !can_end_string(at_, place))) {
    if (!is_doubted || !read_unescaped(start, place, buffer)) return false;
  }
  if (std::any_of(buffer.begin(), buffer.end(), [](char byte) { return byte & 0x80; })) {
    std::string valid = valid_utf8(buffer);
    has_repaired_ |= valid != buffer;
    buffer.swap(valid);
  }
  text = buffer;
  return true;
}

bool Cursor::copy_value(std::string& out, Place place, int depth) {
  if (depth > kDeepest) throw LimitExceeded("its JSON is nested more than 256 deep");
  const int next = peek();
  if (next == '[') {
    ++at_;
    out += '[';
    for (bool is_first = true; !take(']'); is_first = false) {
      if (!is_first) out += ',';
      if (!copy_value(out, kItem, depth + 1) || (!take(',') && peek() != ']')) return false;
    }
    out += ']';
    return true;
  }
  if (next == '{') {
    const size_t start = out.size();
    const bool is_whole = for_each_member([&](std::string_view key) {
      out += out.size() == start ? '{' : ',';
      append_json_string(out, key);
      out += ':';
      return copy_value(out, kMember, depth + 1);
    });
    out += out.size() == start ? "{}" : "}";
    return is_whole;
  }
  std::string_view text;
  if (next == '"') {
    std::string buffer;
    if (!read_string(place, text, buffer)) return false;
    append_json_string(out, text);
    return true;
  }
  if (!read_word(text)) return false;
  if (is_json_number(text) || text == "true" || text == "false" || text == "null") {
    out += text;
  } else {  // Such as inf, which is no damage.
    append_json_string(out, text);
  }
  return true;
}

bool parse_scaled(std::string_view text, int shift, int64_t& value) {
  constexpr __int128 kLargest = int64_t{1} << 62;
  if (parse_short(text, shift, value)) return true;
  while (!text.empty() && text.front() == ' ') text.remove_prefix(1);
  while (!text.empty() && text.back() == ' ') text.remove_suffix(1);
  const bool is_negative = !text.empty() && text[0] == '-';
  size_t at = is_negative || (!text.empty() && text[0] == '+');
  __int128 digits = 0;
  bool has_digits = false, is_fraction = false;
  for (; at < text.size() && (is_digit(text[at]) || (text[at] == '.' && !is_fraction)); ++at) {
    if (text[at] == '.') {
      is_fraction = true;
    } else if (has_digits = true; digits < kLargest * 1000) {
      digits = digits * 10 + (text[at] - '0');
      shift -= is_fraction;
    } else {
      shift += !is_fraction;
    }
  }
  if (at + 1 < text.size() && (text[at] | 32) == 'e') {
    int16_t exponent = 0;
    const char* first = text.data() + at + 1 + (text[at + 1] == '+');
    const auto [last, error] = std::from_chars(first, text.data() + text.size(), exponent);
    if (error != std::errc()) return false;
    at = last - text.data();
    shift += exponent;
  }
  for (; shift > 0 && digits != 0 && digits < kLargest; --shift) digits *= 10;
  for (; shift < 0 && digits != 0; ++shift) digits = (digits + (shift == -1 ? 5 : 0)) / 10;
  if (!has_digits || at != text.size() || digits >= kLargest) return false;
  value = static_cast<int64_t>(is_negative ? -digits : digits);
  return true;
}

}  // namespace marey::chrome
