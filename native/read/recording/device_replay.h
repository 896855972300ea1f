// The third pass, over the chunks with device work: links it to the calls that launched it, and
// through them to operators, spans and modules.
#pragma once

#include <map>
#include <utility>

#include "read/recording/device_arguments.h"
#include "read/recording/name_table.h"
#include "read/recording/survey.h"

namespace marey {

// Waits overlap the work of their stream, so they have the lanes from here down.
constexpr int32_t kWaitLane = -3;

class DeviceReplay {
 public:
  DeviceReplay(Survey& survey, Batch& batch, Window window)
      : survey_(survey), batch_(batch), window_(window) {}

  // From the second pass. `around` is what is open as the call begins, innermost last.
  void note_call(Event& call, const std::vector<Event>& around);
  // Takes the same chunks as the survey did, in the same order.
  void feed(std::string_view body);
  void finish();
  size_t annotation_count() const { return annotations_.size(); }

  std::unordered_map<int32_t, DeviceLimits> limits;
  uint64_t before_launch = 0;

 private:
  struct Launch {
    int64_t correlation;
    int64_t id = -1, start_ns = 0, external_id = -1, span_id = -1;
    EventName *launcher = nullptr, *span = nullptr;
    const std::string *module = nullptr, *collective = nullptr;
  };

  // Null if no device work has this correlation.
  Launch* find(int64_t correlation);
  const Launch* launch_of(const Survey::DeviceWork& work);
  bool is_kept(const Survey::DeviceWork& work);
  void arrange();
  void annotate(const Survey::DeviceWork& work, const Launch& launch);
  void widen_annotations(const std::vector<const Survey::DeviceWork*>& ordered);
  void place_on_lanes();
  void add(const Survey::DeviceWork& work, EventName& name, const EventFields& fields);

  Survey& survey_;
  Batch& batch_;
  const Window window_;
  NameTable names_;
  JsonObject json_;
  bool has_launches_ = false, is_arranged_ = false;
  std::vector<Launch> launches_;  // In order of correlation.
  size_t last_found_ = 0;
  std::unordered_set<std::string> texts_;
  std::map<std::tuple<int64_t, int32_t, uint32_t>, DeviceRow> annotations_;
  std::unordered_map<int64_t, int32_t> lanes_;  // By id, for the few that are not on the first.
  size_t next_work_ = 0;
};

}  // namespace marey
