// What is kept in memory of a Chrome trace: 56 bytes for each event. Arguments go to Python, which
// keeps them on disk.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "read/linker/linker.h"

namespace marey::chrome {

using namespace linker;

constexpr size_t kMostMetadata = 10'000;

// Where in the file a track's events are.
struct TrackOrigin {
  std::string pid, tid;
  int64_t device, stream;  // From the events' arguments.
};

// An event that belongs to one run of a program on a TPU.
struct ProgramRun {
  uint32_t event;
  int64_t run, device;
};

// A beginning or an end that was written apart from its other half.
struct Half {
  uint64_t key;
  int64_t time_ns;
  uint32_t event;  // kNone for an end.
  uint32_t late_args;
};

struct MetadataEvent {
  std::string name, pid, tid, args;
};

struct Block {
  size_t first_event;
  uint64_t args_offset;
};

struct Index : EventTable {
  std::vector<TrackOrigin> origins;  // By track.
  std::unordered_map<uint32_t, std::string>
      task_types;  // By label, as JSON. Ascend's tasks have one.
  std::vector<ProgramRun> program_runs;
  std::vector<Block> blocks{{0, 0}};
  std::deque<Half> halves;
  std::vector<std::pair<uint32_t, int64_t>> steps;  // The event, and the step's number.
  std::vector<std::string> late_args{""};
  std::unordered_map<uint32_t, uint32_t> late_args_of;  // By event.

  bool is_our_export = false;
  std::string new_args;  // Until Python takes them.
  uint64_t args_size = 0;
  std::vector<MetadataEvent> metadata_events;
  size_t other_metadata_events = 0;  // Those that name no process or thread.
  std::vector<std::pair<std::string, std::string>> metadata;  // JSON, or empty if too large.
};

// A track that only its name shows to be a device's.
struct DeviceRow {
  int64_t device, stream;
  // The category of a label's events, or none to leave them where they are.
  std::function<std::optional<std::string>(uint32_t label)> category_of;
};

// These complete the index for the linker, in this order.
void move_to_devices(Index& index, const std::unordered_map<uint32_t, DeviceRow>& rows);
void pair_halves(Index& index);
void find_program_launches(Index& index);

}  // namespace marey::chrome
