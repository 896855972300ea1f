// The room that all of a recording's processes on one host may take together. They count it in a
// small file on local storage.
#pragma once

#include "record/core/file.h"

namespace marey {

class DiskShare {
 public:
  struct Account {
    int64_t limit;
    int64_t used;
  };

  struct Setting {
    const char* path = "";  // Empty if there is no limit.
    Account opening{};      // It holds only for the process that makes the file.
    int is_temporary = 0;   // Then the last process to leave removes the file.
  };

  // Throws std::system_error.
  explicit DiskShare(const Setting& setting);

  // As of the last call of any method.
  const Account& account() const { return account_; }
  // The most that a file which starts now could grow to.
  size_t reach() const;

  // Books up to `wanted` more bytes, in whole `grain`s, for a file that has `size`.
  size_t take(size_t size, size_t wanted, size_t grain);
  void give_back(size_t count);
  void leave();
  void close_in_child() { file_.close(); }

 private:
  template <class Change>
  void update(Change change);

  File file_;
  Account account_;
  const bool is_temporary_;
};

}  // namespace marey
