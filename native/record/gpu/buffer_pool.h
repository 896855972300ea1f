// The bounded pool of buffers that CUPTI borrows. Any thread may borrow or return, with no lock.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace marey {

class BufferPool {
 public:
  // Small, because a buffer comes back only once all its work is done, and a kill loses the rest.
  static constexpr size_t kBufferSize = 256 << 10;
  static constexpr size_t kBuffers = 512;

  // Throws std::bad_alloc. A buffer takes memory only once it has been used.
  void allocate();
  // Null if all are on loan.
  uint8_t* lend();
  // Always there, for records that have to be thrown away.
  uint8_t* scratch() const { return memory_ + kBuffers * kBufferSize; }
  bool owns(const uint8_t* buffer) const { return buffer >= memory_ && buffer < scratch(); }
  // The lowest free one is always lent, so this says that few are out.
  bool is_among_first(const uint8_t* buffer, size_t count) const {
    return buffer >= memory_ && buffer < memory_ + count * kBufferSize;
  }
  // It is wiped, so that no old record can show through a new one that is incomplete.
  void take_back(uint8_t* buffer, size_t used);

  // Loans are numbered from 1.
  uint64_t last_loan() const { return last_loan_; }
  bool is_any_out_until(uint64_t loan) const;
  // Those that are out now may never come back, and are not waited for.
  void write_off_loans() { last_written_off_ = last_loan(); }

 private:
  uint8_t* memory_ = nullptr;
  std::atomic<uint64_t> last_loan_{0}, last_written_off_{0};
  std::atomic<uint64_t> loans_[kBuffers] = {};
};

}  // namespace marey
