// A recording file on local storage, mapped once at its largest size and allocated in extents.
#pragma once

#include <optional>

#include "record/core/disk_share.h"
#include "record/core/fault_guard.h"
#include "record/core/file.h"

namespace marey {

struct SizeLimits {
  size_t max_size = 0;
  DiskShare::Setting share;
};

// Only `base`, `prefault` and `release_pages` may be called by several threads at once.
class MappedFile {
 public:
  static constexpr int kShareUsedUp = -1;

  // Throws std::system_error.
  MappedFile(const std::string& path, const SizeLimits& limits);
  ~MappedFile();

  char* base() const { return base_; }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  const std::string& path() const { return file_.path(); }
  // The most that it could grow to, as things stood at the start.
  size_t reach() const { return reach_; }
  int64_t share_limit() const { return share_->account().limit; }

  // Adds an extent. Returns 0, an errno or kShareUsedUp.
  int grow();
  bool is_damaged();
  // Gives a truncated file its size back, zeros in place of what was cut. Returns success.
  bool repair();
  // At the end.
  void trim(size_t size);

  void prefault(char* start, size_t size) const;
  // The data stays in the file, but stops counting as this process's memory.
  void release_pages(char* start, size_t size) const;
  void close_in_child();

 private:
  int allocate(size_t offset, size_t size);
  char* map(char* where);

  File file_;
  std::optional<DiskShare> share_;
  size_t capacity_;
  size_t reach_;
  size_t size_ = 0;
  char* base_ = nullptr;
  GuardedRange* guard_ = nullptr;
};

}  // namespace marey
