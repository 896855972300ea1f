// Seven bits a byte, the lowest first, as Protocol Buffers write numbers.
#pragma once

#include <cstdint>
#include <string>

namespace marey {

inline void add_varint(std::string& bytes, uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(static_cast<char>(number | 0x80));
  bytes.push_back(static_cast<char>(number));
}

}  // namespace marey
