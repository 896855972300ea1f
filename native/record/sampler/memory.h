// Reads memory that another thread may free at any moment. Every read goes through the kernel,
// which turns a bad address into an error instead of a crash.
#pragma once

#include <cstdint>
#include <string>

namespace marey {

// Throws std::system_error if the system does not let the process read its own memory.
void check_memory_access();

// Only for marey's own threads, which no forked child has.
bool read_memory(uintptr_t address, void* into, size_t size);

template <class T>
bool read_memory(const void* address, T& into) {
  return read_memory(reinterpret_cast<uintptr_t>(address), &into, sizeof into);
}

// Appends a Python string as UTF-8.
bool read_python_text(const void* address, std::string& text);

}  // namespace marey
