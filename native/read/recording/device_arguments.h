// Describes device work with the keys that Kineto uses.
#pragma once

#include "common/json.h"
#include "read/recording/records.h"

namespace marey {

// What one multiprocessor of an NVIDIA GPU can hold at once.
struct DeviceLimits {
  uint32_t multiprocessors, threads, registers, shared_memory, blocks, reserved_shared_memory;
};

// `limits` may be null. Returns the estimated occupancy in percent, or -1.
int64_t describe_kernel(JsonObject& json, const KernelField& kernel, const DeviceLimits* limits);
void describe_transfer(JsonObject& json, const TransferField& transfer, int64_t duration_ns);
void describe_wait(JsonObject& json, const WaitField& wait, std::string_view name);

}  // namespace marey
