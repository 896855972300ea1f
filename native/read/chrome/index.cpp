#include "read/chrome/index.h"

#include <algorithm>
#include <tuple>

namespace marey::chrome {

void move_to_devices(Index& index, const std::unordered_map<uint32_t, DeviceRow>& rows) {
  std::multimap<std::pair<uint32_t, int64_t>, FlowPoint*> points;  // By track and time.
  for (FlowPoint& point : index.flow_points) {
    if (point.event == kNone && rows.count(point.track))
      points.insert({{point.track, point.time_ns}, &point});
  }
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> labels;  // By track and old label.
  std::map<std::pair<uint32_t, TrackKind>, uint32_t> tracks;
  for (uint32_t number = 0; number < index.events.size(); ++number) {
    Event& event = index.events[number];
    const auto row = rows.find(event.track);
    if (row == rows.end()) continue;
    const auto [label, is_new_label] = labels.try_emplace({event.track, event.label}, kNone);
    if (const auto category = is_new_label ? row->second.category_of(event.label) : std::nullopt) {
      label->second = index.labels.size();
      index.labels.push_back({index.labels[event.label].name, *category, role_of(*category)});
    }
    if (label->second == kNone) continue;
    event.label = label->second;
    const TrackKind kind =
        index.role(event) == Role::kWait ? TrackKind::kWaits : TrackKind::kDevice;
    const auto [track, is_new_track] = tracks.try_emplace({event.track, kind}, index.tracks.size());
    if (is_new_track) {
      const TrackOrigin old = index.origins[event.track];
      index.origins.push_back({old.pid, old.tid, row->second.device, row->second.stream});
      index.tracks.push_back({kind});
    }
    // A wait leaves its stream's own lane, where a flow would look for it.
    const auto [first, last] = points.equal_range({event.track, event.start_ns});
    for (auto point = first; point != last; ++point) point->second->event = number;
    points.erase(first, last);
    --index.tracks[event.track].events;
    ++index.tracks[event.track = track->second].events;
  }
}

void pair_halves(Index& index) {
  std::stable_sort(index.halves.begin(), index.halves.end(),
                   [](const Half& left, const Half& right) {
                     return std::pair(left.key, left.time_ns) < std::pair(right.key, right.time_ns);
                   });
  int64_t last_ns = INT64_MIN;
  std::vector<const Half*> open;
  for (const Half& half : index.halves) {
    last_ns = std::max(last_ns, half.time_ns);
    if (!open.empty() && open.back()->key != half.key) open.clear();
    if (half.event != kNone) {
      open.push_back(&half);
    } else if (open.empty()) {
      ++index.counts["unmatched_end"];
    } else {
      Event& event = index.events[open.back()->event];
      event.duration_ns = half.time_ns - event.start_ns;
      event.is_finished = true;
      if (half.late_args != 0) index.late_args_of[open.back()->event] = half.late_args;
      open.pop_back();
    }
  }
  index.halves = {};
  for (const Event& event : index.events)
    last_ns = std::max({last_ns, event.start_ns, event.end_ns()});
  for (Event& event : index.events) {
    if (event.duration_ns < 0) event.duration_ns = last_ns - event.start_ns;
    if (!event.is_finished) ++index.counts["unfinished"];
  }
}

// A TPU's operations name no launch. The module around them names its run, and so does the host.
void find_program_launches(Index& index) {
  std::map<std::pair<int64_t, int64_t>, uint32_t> launches;  // By run and device.
  for (const auto& [number, run, device] : index.program_runs) {
    if (index.labels[index.events[number].label].name == "DoEnqueueProgram")
      launches.try_emplace({run, device}, number);
  }
  const auto device_of = [&](const Event& event) { return index.origins[event.track].device; };
  // The start and the launch, by device and end.
  std::map<std::pair<int64_t, int64_t>, std::pair<int64_t, uint32_t>> modules;
  for (const ProgramRun& each : index.program_runs) {
    const Event& event = index.events[each.event];
    const auto launch = launches.find({each.run, device_of(event)});
    if (index.tracks[event.track].is_on_device && launch != launches.end())
      modules[{device_of(event), event.end_ns()}] = {event.start_ns, launch->second};
  }
  if (modules.empty()) return;
  for (Event& event : index.events) {
    if (index.role(event) != Role::kWork) continue;
    const auto around = modules.upper_bound({device_of(event), event.start_ns});
    if (around != modules.end() && around->first.first == device_of(event) &&
        around->second.first <= event.start_ns)
      event.parent = around->second.second;
  }
}

}  // namespace marey::chrome
