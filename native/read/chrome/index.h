// What is kept in memory of a Chrome trace: 56 bytes for each event. Arguments go to Python, which
// keeps them on disk.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

namespace marey::chrome {

constexpr uint32_t kNone = UINT32_MAX;
constexpr int64_t kNoNumber = INT64_MIN;
constexpr size_t kMostMetadata = 10'000;

// What a category means for linking.
enum class Role : uint8_t { kOther, kRange, kFunction, kCall, kWork, kWait, kOnDevice };

struct Label {
  std::string name, category;
  Role role;
};

// chrome/tracks.py has the same numbers.
enum class TrackKind : uint8_t { kThread, kAsync, kSteps, kDevice, kWaits, kProfiler, kSamples };

struct Track {
  std::string pid, tid;
  TrackKind kind;
  int64_t device, stream;  // From the events' arguments.
  uint64_t events = 0;
  // Python sets these once it has seen all tracks.
  uint32_t group = 0, process = 0;
  bool is_on_device = false;
};

struct Event {
  int64_t start_ns, duration_ns, self_ns;
  int64_t correlation;
  uint32_t label, track;
  uint32_t parent;
  uint32_t external;  // The file's External id. Once linked, the range around a call.
  uint32_t args_size;
  uint16_t lane;
  bool is_finished : 1, is_recursive : 1, has_work : 1, is_instant : 1;
  bool begins_flow : 1, ends_flow : 1;

  int64_t end_ns() const { return start_ns + duration_ns; }
};

// A beginning or an end that was written apart from its other half.
struct Half {
  uint64_t key;
  int64_t time_ns;
  uint32_t event;  // kNone for an end.
  uint32_t late_args;
};

struct FlowPoint {
  uint64_t key;
  int64_t time_ns;
  uint32_t track;
  uint32_t event;  // Once linked, unless the event itself carried the point.
  bool is_start, binds_to_next;
  bool may_start = false;  // It passes a flow on, or starts it if none came before.
};

struct MetadataEvent {
  std::string name, pid, tid, args;
};

struct Block {
  size_t first_event;
  uint64_t args_offset;
};

struct Index {
  std::deque<Label> labels;
  std::vector<Track> tracks;
  std::deque<Event> events;
  std::vector<Block> blocks{{0, 0}};
  std::deque<Half> halves;
  std::deque<FlowPoint> flow_points;
  std::vector<std::pair<uint32_t, int64_t>> steps;  // The event, and the step's number.
  std::vector<std::string> late_args{""};
  std::unordered_map<uint32_t, uint32_t> late_args_of;  // By event.
  std::vector<std::pair<uint32_t, uint32_t>> flows;  // The events at the end and the start, sorted.

  bool is_our_export = false;
  std::string new_args;  // Until Python takes them.
  uint64_t args_size = 0;
  std::vector<MetadataEvent> metadata_events;
  size_t other_metadata_events = 0;  // Those that name no process or thread.
  std::vector<std::pair<std::string, std::string>> metadata;  // JSON, or empty if too large.
  std::map<std::string, uint64_t> counts;                     // Of what health tells of.
};

// Pairs halves, nests events, and links device work to its launches and flows to their ends.
void link(Index& index);

}  // namespace marey::chrome
