// The parts of NVTX 3's injection interface that marey uses. The tests check them against its
// headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace marey::nvtx {

constexpr uint32_t kCallbackTable = 1;
constexpr int kCoreModule = 1, kDomainModule = 5;

enum CoreSlot {
  kMarkEx = 1,
  kMarkA = 2,
  kMarkW = 3,
  kRangeStartEx = 4,
  kRangeStartA = 5,
  kRangeStartW = 6,
  kRangeEnd = 7,
  kRangePushEx = 8,
  kRangePushA = 9,
  kRangePushW = 10,
  kRangePop = 11,
};

enum DomainSlot {
  kDomainMarkEx = 1,
  kDomainRangeStartEx = 2,
  kDomainRangeEnd = 3,
  kDomainRangePushEx = 4,
  kDomainRangePop = 5,
  kDomainRegisterStringA = 10,
  kDomainRegisterStringW = 11,
  kDomainCreateA = 12,
  kDomainCreateW = 13,
};

enum MessageType : int32_t { kAscii = 1, kWide = 2, kRegistered = 3 };
enum PayloadType : int32_t {
  kUnsigned64 = 1,
  kSigned64 = 2,
  kDouble = 3,
  kUnsigned32 = 4,
  kSigned32 = 5,
  kFloat = 6,
};

struct Attributes {
  uint16_t version, size;
  uint32_t category;
  int32_t color_type;
  uint32_t color;
  int32_t payload_type;
  int32_t unused;
  uint64_t payload;
  int32_t message_type;
  const void* message;
};

using Function = void (*)();

struct CallbackTable {
  size_t size;
  int (*get_functions)(int module, Function*** slots, unsigned int* count);
};

using GetExportTable = const void* (*)(uint32_t table);

}  // namespace marey::nvtx
