// The second pass over a file: pairs records into events, with parents, self times and lanes.
// An event leaves as soon as it ends, so memory follows what is open, not the size of the file.
#pragma once

#include <map>
#include <set>

#include "decoder/batch.h"
#include "decoder/survey.h"

namespace marey {

// Lane 0 is the thread's own. Within any one lane, events nest.
constexpr int32_t kSampleLane = -1;

// A thread's extra lanes.
class Lanes {
 public:
  // Gives a lane that is free from `start_ns`. With `prefer_new`, old ones are reused only once
  // there are many.
  int32_t take(int64_t start_ns, bool prefer_new);
  void give_back(int32_t lane, int64_t free_from_ns) { free_.emplace(free_from_ns, lane); }
  // Takes this very lane again, if nobody has had it since it was given back at `free_from_ns`.
  bool take_again(int32_t lane, int64_t free_from_ns) { return free_.erase({free_from_ns, lane}); }

 private:
  std::set<std::pair<int64_t, int32_t>> free_;
  int32_t count_ = 0;
};

// The open events of a thread or of one asyncio task, innermost last.
struct Track {
  std::vector<Event> open;
  int32_t lane = 0;
  int64_t accounted_ns = 0;  // Self time has been given out up to here.
  uint64_t context = 0;
  bool is_by_context = false;
};

struct ReplayedThread {
  uint32_t tid = 0;
  std::string name;
  int64_t now_ns = INT64_MIN;
  bool is_after_gap = false;
  Track own;
  Lanes lanes;
  std::unordered_map<uint64_t, Track> tasks;
  std::unordered_map<uint64_t, Track*> task_of_context;
  std::unordered_map<uint32_t, Track*> task_of_event;
  // Events that left their track for a lane of their own before they ended.
  std::unordered_map<uint32_t, std::pair<Event, Placement>> adrift;
  std::vector<uint32_t> hidden;
};

class Replay {
 public:
  Replay(const Survey& survey, Timeline timeline, int64_t first_id, Window window)
      : survey_(survey), timeline_(std::move(timeline)), window_(window), next_id_(first_id) {}

  // `is_carried` marks records rescued from overwritten chunks, whose neighbours are gone.
  void feed(std::string_view body, bool is_carried);
  // Ends whatever is still open, as unfinished.
  void finish(int64_t end_ns);

  Batch batch;
  std::map<uint32_t, ReplayedThread> threads;
  uint64_t unfinished = 0;

 private:
  void define_name(const Record& record, std::string_view bytes);
  int64_t advance(ReplayedThread& thread, int64_t time_ns, bool is_carried);
  void begin(ReplayedThread& thread, uint32_t serial, const Record& record, std::string_view bytes,
             int64_t time_ns);
  void add_details(Event& event, const EventFields& fields);
  Track& choose_track(ReplayedThread& thread, const EventFields& fields);
  void occupy_lane(ReplayedThread& thread, Track& track, int64_t time_ns);
  void emit_apart(ReplayedThread& thread, Event& event, int64_t parent, int64_t end_ns,
                  bool finished = true);
  void end(ReplayedThread& thread, uint32_t number, std::string_view args, int64_t time_ns);
  void end_on_track(ReplayedThread& thread, Track& track, size_t index, int64_t time_ns,
                    bool finished);

  const Survey& survey_;
  Timeline timeline_;
  Window window_;
  int64_t next_id_;
  std::unordered_map<std::string, EventName> names_;
  std::unordered_map<std::string, SharedText> inputs_;
  EventName* slots_[kNameSlots] = {};
};

}  // namespace marey
