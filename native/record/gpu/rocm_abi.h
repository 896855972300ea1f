// The parts of ROCm that marey uses. The tests check them against AMD's headers, where those are
// to be had.
#pragma once

#include <cstddef>
#include <cstdint>

namespace marey::hsa {

constexpr int kMajorVersion = 0;
using SystemGetInfo = int (*)(int attribute, void* value);

}  // namespace marey::hsa

namespace marey::roctx {

enum Operation : uint32_t { kMark = 0, kPush = 1, kPop = 2, kStart = 3, kStop = 4 };

}  // namespace marey::roctx

namespace marey::roctracer {

constexpr uint32_t kOperationDomain = 2;
constexpr uint32_t kEnter = 0;

enum Operation : uint32_t { kDispatch = 0, kCopy = 1, kBarrier = 2 };

// HIP numbers its commands as OpenCL does.
enum Kind : uint32_t {
  kDeviceToHost = 0x11f3,
  kHostToDevice = 0x11f4,
  kDeviceToDevice = 0x11f5,
  kDeviceToHost2d = 0x1201,
  kHostToDevice2d = 0x1202,
  kDeviceToDevice2d = 0x1203,
  kFill = 0x1207,
};

struct Record {
  uint32_t domain, kind, operation;
  uint64_t correlation, start, end;
  int32_t device;
  uint64_t queue;
  union {
    uint64_t bytes;
    const char* kernel_name;
  };
};

// The call's arguments follow.
struct CallData {
  uint64_t correlation;
  uint32_t phase;
};

struct RoctxData {
  const char* message;
  uint64_t range;
};

using CallCallback = void (*)(uint32_t domain, uint32_t id, const void* data, void* user);
using BufferCallback = void (*)(const char* begin, const char* end, void* user);

struct PoolProperties {
  uint32_t mode;
  size_t buffer_size;
  void* allocate;
  void* allocate_user;
  BufferCallback on_buffer;
  void* on_buffer_user;
};

using OpenPool = int (*)(const PoolProperties* properties, void** pool);
using Flush = int (*)(void* pool);
using NextRecord = int (*)(const Record* record, const Record** next);
using GetTimestamp = int (*)(uint64_t* timestamp);

}  // namespace marey::roctracer

namespace marey::rocprofiler {

constexpr uint32_t kFirstStableVersion = 10000;  // 1.0.0. The layouts changed before it.
// From here on, starting or stopping a context while queues are busy can hang the program.
constexpr uint32_t kFirstVersionThatCanHang = 10300;
constexpr uint32_t kTracingCategory = 1;
constexpr uint32_t kLossless = 2;
constexpr uint32_t kEnter = 1;
constexpr int32_t kSymbolRegistered = 2;
constexpr int32_t kEnqueued = 1;
constexpr uint32_t kAgentVersion = 1;
constexpr size_t kAgentSize = 312;
constexpr uint32_t kGpuAgent = 2;
// A call's payload starts with its size, which varies with the release, and ends with its result.
constexpr size_t kHipResultSize = 24, kRoctxResultSize = 8;

enum CallbackKind : uint32_t {
  kHipCalls = 5,
  kRoctxCalls = 7,
  kCodeObjects = 10,
  kDispatchCalls = 12,
  kCopyCalls = 13,
};
enum BufferKind : uint32_t { kCopies = 10, kDispatches = 11 };

struct CallbackRecord {
  uint64_t context, thread;
  uint64_t correlation, external_correlation, ancestor;
  uint32_t kind;
  int32_t operation;
  uint32_t phase;
  const void* payload;
};

struct KernelSymbol {
  uint64_t size, kernel, code_object;
  const char* name;
};

struct RecordHeader {
  uint32_t category, kind;
  const void* payload;
};

struct DispatchRecord {
  uint64_t size;
  uint32_t kind, operation;
  uint64_t correlation, external_correlation, thread, start, end;
  uint64_t info_size, agent, queue, kernel, dispatch;
  uint32_t private_memory, shared_memory;
  uint32_t workgroup[3];
  uint32_t grid[3];  // In work-items.
};

struct CopyRecord {
  uint64_t size;
  uint32_t kind, direction;
  uint64_t correlation, external_correlation, thread, start, end;
  uint64_t target_agent, source_agent, bytes;
};

struct Agent {
  uint64_t size, id;
  uint32_t type;
  char unused[268];
  int32_t number_among_its_type;
};

struct ClientId {
  size_t size;
  const char* name;
};

struct ConfigureResult {
  size_t size;
  int (*initialize)(void* finalize_early, void* user);
  void (*finalize)(void* user);
  void* user;
};

using Callback = void (*)(CallbackRecord record, uint64_t* call_data, void* user);
using BufferCallback = void (*)(uint64_t context, uint64_t buffer, RecordHeader** headers,
                                size_t count, void* user, uint64_t dropped);
using AgentCallback = int (*)(uint32_t version, const void** agents, size_t count, void* user);

using CreateContext = int (*)(uint64_t* context);
using StartContext = int (*)(uint64_t context);
using CreateBuffer = int (*)(uint64_t context, size_t size, size_t watermark, uint32_t policy,
                             BufferCallback callback, void* user, uint64_t* buffer);
using ConfigureCallbacks = int (*)(uint64_t context, uint32_t kind, const int32_t* operations,
                                   size_t count, Callback callback, void* user);
using ConfigureBuffer = int (*)(uint64_t context, uint32_t kind, const int32_t* operations,
                                size_t count, uint64_t buffer);
using FlushBuffer = int (*)(uint64_t buffer);
using QueryAgents = int (*)(uint32_t version, AgentCallback callback, size_t agent_size,
                            void* user);
using GetTimestamp = int (*)(uint64_t* timestamp);

}  // namespace marey::rocprofiler
