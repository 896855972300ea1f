#include "record/gpu/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <new>

namespace marey {

void BufferPool::allocate() {
  if (memory_ != nullptr) return;
  void* mapped = mmap(nullptr, (kBuffers + 1) * kBufferSize, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  memory_ = static_cast<uint8_t*>(mapped);
}

uint8_t* BufferPool::lend() {
  const uint64_t loan = ++last_loan_;
  for (size_t index = 0; index < kBuffers; ++index) {
    uint64_t free = 0;
    if (loans_[index] == 0 && loans_[index].compare_exchange_strong(free, loan)) {
      return memory_ + index * kBufferSize;
    }
  }
  return nullptr;
}

void BufferPool::take_back(uint8_t* buffer, size_t used) {
  std::memset(buffer, 0, std::min(used, kBufferSize));
  loans_[(buffer - memory_) / kBufferSize] = 0;
}

bool BufferPool::is_any_out_until(uint64_t until) const {
  const uint64_t after = last_written_off_;
  return std::any_of(std::begin(loans_), std::end(loans_),
                     [=](uint64_t loan) { return loan > after && loan <= until; });
}

}  // namespace marey
