#pragma once

#include <cstdint>
#include <string>

namespace marey {

// Appends one character as UTF-8. A lone surrogate, or what is no character, becomes U+FFFD.
inline void append_character(std::string& out, uint32_t point) {
  if ((point >= 0xd800 && point < 0xe000) || point > 0x10ffff) point = 0xfffd;
  int tail = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  out += static_cast<char>("\0\xc0\xe0\xf0"[tail] | point >> 6 * tail);
  while (tail-- > 0) out += static_cast<char>(0x80 | (point >> 6 * tail & 0x3f));
}

}  // namespace marey
