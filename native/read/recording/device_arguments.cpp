#include "read/recording/device_arguments.h"

#include <cmath>

namespace marey {
namespace {

constexpr uint64_t kWarpSize = 32;
constexpr uint64_t kRegisterFiles = 4;
constexpr uint64_t kRegisterGrain = 256;

uint64_t round_up(uint64_t size, uint64_t grain) { return (size + grain - 1) / grain * grain; }

double six_places(double value) { return std::round(value * 1e6) / 1e6; }

uint64_t blocks_that_fit(const KernelField& kernel, const DeviceLimits& limits, uint64_t threads) {
  const uint64_t warps = round_up(threads, kWarpSize) / kWarpSize;
  uint64_t blocks = std::min<uint64_t>(limits.blocks, limits.threads / kWarpSize / warps);
  if (kernel.registers != 0) {
    const uint64_t of_a_warp = round_up(kernel.registers * kWarpSize, kRegisterGrain);
    const uint64_t in_a_file = limits.registers / kRegisterFiles / of_a_warp;
    blocks = std::min(blocks, in_a_file * kRegisterFiles / warps);
  }
  // The GPUs that reserve some for each block are those with the finer grain.
  const uint64_t shared = round_up(uint64_t{kernel.shared_memory} + limits.reserved_shared_memory,
                                   limits.reserved_shared_memory != 0 ? 128 : 256);
  return shared == 0 ? blocks : std::min(blocks, limits.shared_memory / shared);
}

}  // namespace

int64_t describe_kernel(JsonObject& json, const KernelField& kernel, const DeviceLimits* limits) {
  if (kernel.context != 0) json.add("context", kernel.context);
  if (kernel.registers != 0) json.add("registers per thread", kernel.registers);
  json.add("shared memory", kernel.shared_memory);
  json.add_triple("grid", kernel.grid[0], kernel.grid[1], kernel.grid[2]);
  json.add_triple("block", kernel.block[0], kernel.block[1], kernel.block[2]);

  const uint64_t threads = uint64_t{kernel.block[0]} * kernel.block[1] * kernel.block[2];
  if (limits == nullptr || limits->multiprocessors == 0 || limits->threads == 0 || threads == 0) {
    return -1;
  }
  const double blocks =
      double(kernel.grid[0]) * kernel.grid[1] * kernel.grid[2] / limits->multiprocessors;
  const double resident = std::min<double>(blocks, blocks_that_fit(kernel, *limits, threads));
  json.add_float("blocks per SM", six_places(blocks));
  json.add_float("warps per SM", six_places(blocks * threads / kWarpSize));
  const int64_t occupancy = std::lround(100 * resident * threads / limits->threads);
  json.add("est. achieved occupancy %", occupancy);
  return occupancy;
}

void describe_transfer(JsonObject& json, const TransferField& transfer, int64_t duration_ns) {
  if (transfer.context != 0) json.add("context", transfer.context);
  if (transfer.from_device >= 0) {
    json.add("fromDevice", transfer.from_device);
    json.add("toDevice", transfer.to_device);
  }
  if (transfer.bytes == 0) return;  // It is not known.
  json.add("bytes", transfer.bytes);
  if (duration_ns > 0)
    json.add_float("memory bandwidth (GB/s)", 1.0 * transfer.bytes / duration_ns);
}

void describe_wait(JsonObject& json, const WaitField& wait, std::string_view name) {
  json.add("context", wait.context);
  json.add("cuda_sync_kind", name);
  if (name != "Event Sync" && name != "Stream Wait Event") return;
  const bool is_known = wait.recording_call != 0;
  json.add("wait_on_stream", is_known ? static_cast<int32_t>(wait.stream) : -1);
  json.add("wait_on_cuda_event_record_corr_id", is_known ? wait.recording_call : -1);
  json.add("wait_on_cuda_event_id", wait.event);
}

}  // namespace marey
