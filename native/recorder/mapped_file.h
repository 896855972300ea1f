// A recording file on local storage, mapped once at its largest size and allocated in extents.
#pragma once

#include "recorder/fault_guard.h"
#include "recorder/file.h"

namespace marey {

// Only `base`, `prefault` and `release_pages` may be called by several threads at once.
class MappedFile {
 public:
  // Throws std::system_error.
  MappedFile(const std::string& path, size_t max_size);
  ~MappedFile();

  char* base() const { return base_; }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  const std::string& path() const { return file_.path(); }

  // Adds an extent. Returns 0 or an errno.
  int grow();
  bool is_damaged();
  // Gives a truncated file its size back, zeros in place of what was cut. Returns success.
  bool repair();
  void trim(size_t size);

  void prefault(char* start, size_t size) const;
  // The data stays in the file, but stops counting as this process's memory.
  void release_pages(char* start, size_t size) const;
  void close_in_child() { file_.close(); }

 private:
  int allocate(size_t offset, size_t size);
  char* map(char* where);

  File file_;
  size_t capacity_;
  size_t size_ = 0;
  char* base_ = nullptr;
  GuardedRange* guard_ = nullptr;
};

}  // namespace marey
