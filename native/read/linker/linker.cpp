#include <algorithm>
#include <tuple>

#include "read/chrome/index.h"
#include "read/lanes.h"

namespace marey::chrome {
namespace {

// Keeps the time linear when thousands of events overlap.
constexpr size_t kLongestSearch = 256;

using Order = std::vector<uint32_t>;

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

// Events by group. Within one, in order of start and outermost first.
std::vector<Order> sort_groups(const Index& index) {
  std::vector<Order> groups(index.tracks.size());
  std::vector<size_t> sizes(groups.size());
  for (const Track& track : index.tracks) sizes[track.group] += track.events;
  for (size_t group = 0; group < groups.size(); ++group) groups[group].reserve(sizes[group]);
  for (uint32_t number = 0; number < index.events.size(); ++number) {
    groups[index.tracks[index.events[number].track].group].push_back(number);
  }
  for (Order& order : groups) {
    // Of two with the same times, a call is the inner, and an annotation on a device the outer.
    const auto depth = [&](const Event& event) {
      const Role role = index.labels[event.label].role;
      return event.is_instant * 4 + (role == Role::kCall || role == Role::kWork);
    };
    const auto is_before = [&](uint32_t first, uint32_t second) {
      const Event &left = index.events[first], &right = index.events[second];
      if (left.start_ns != right.start_ns) return left.start_ns < right.start_ns;
      if (left.duration_ns != right.duration_ns) return left.duration_ns > right.duration_ns;
      return depth(left) < depth(right);
    };
    // Kineto writes a thread's operators in order, and the rest after them.
    const auto rest = std::is_sorted_until(order.begin(), order.end(), is_before);
    std::stable_sort(rest, order.end(), is_before);
    std::inplace_merge(order.begin(), rest, order.end(), is_before);
  }
  return groups;
}

bool has_ended(const Event& outer, const Event& next) {
  return outer.end_ns() < next.start_ns ||
         (outer.end_ns() == next.start_ns && next.duration_ns > 0);
}

// A parent is the latest to start of those that hold the event whole.
void find_parents(Index& index, const Order& order, bool is_async) {
  struct Open {
    uint32_t number;
    int64_t covered_ns;  // Its children have been taken off its self time up to here.
  };
  std::vector<Open> open;
  for (const uint32_t number : order) {
    Event& event = index.events[number];
    event.self_ns = event.duration_ns;
    while (!open.empty() && has_ended(index.events[open.back().number], event)) open.pop_back();
    const bool is_function = index.labels[event.label].role == Role::kFunction;
    const auto outermost = open.rbegin() + std::min(open.size(), kLongestSearch);
    for (auto each = open.rbegin(); each != outermost; ++each) {
      Event& outer = index.events[each->number];
      if (outer.end_ns() < event.end_ns() || (is_async && outer.external != event.external))
        continue;
      event.is_recursive |= is_function && outer.label == event.label && event.duration_ns > 0;
      if (event.parent == kNone) {
        event.parent = each->number;
        outer.self_ns -=
            std::max<int64_t>(event.end_ns() - std::max(event.start_ns, each->covered_ns), 0);
        each->covered_ns = std::max(each->covered_ns, event.end_ns());
      }
      if (!is_function || event.is_recursive) break;
    }
    if (event.duration_ns > 0) open.push_back({number, event.start_ns});
  }
}

// Whatever would cross another on the first lane moves to one of its own.
void find_lanes(Index& index, const Order& order, bool is_on_device) {
  Lanes extra;
  std::vector<Event*> open;
  const auto move_aside = [&](Event& event) {
    const int32_t lane = extra.take(event.start_ns, false);
    extra.give_back(lane, event.end_ns());
    event.lane = std::min<int32_t>(lane, UINT16_MAX);
  };
  const auto is_work = [&](const Event& event) {
    return index.labels[event.label].role == Role::kWork;
  };
  for (const uint32_t number : order) {
    Event& event = index.events[number];
    if (is_on_device) {
      event.self_ns =
          index.labels[event.label].category == "gpu_user_annotation" ? 0 : event.duration_ns;
    }
    if (event.duration_ns == 0) continue;
    while (!open.empty() && has_ended(*open.back(), event)) open.pop_back();
    // Work has the first claim on its stream's own lane.
    while (is_work(event) && !open.empty() && !is_work(*open.back()) &&
           open.back()->end_ns() < event.end_ns()) {
      move_aside(*open.back());
      open.pop_back();
    }
    if (open.empty() || (event.end_ns() <= open.back()->end_ns() && !is_work(*open.back()))) {
      open.push_back(&event);
    } else {
      move_aside(event);
    }
  }
}

// Sorted numbers of events, looked up by process and a key of theirs.
class Lookup {
 public:
  template <class Key, class Filter>
  Lookup(const Index& index, Key key, Filter is_wanted) : index_(index) {
    for (uint32_t number = 0; number < index.events.size(); ++number) {
      const Event& event = index.events[number];
      if (is_wanted(event)) entries_.push_back({key(event), process_of(event), number});
    }
    std::sort(entries_.begin(), entries_.end());
  }

  // The latest to start by `time_ns`, or else the first: files repeat ids across sessions.
  uint32_t find(int64_t key, const Event& asker, int64_t time_ns) const {
    uint32_t best = kNone;
    auto entry =
        std::lower_bound(entries_.begin(), entries_.end(), Entry{key, process_of(asker), 0});
    for (size_t seen = 0; entry != entries_.end() && seen < kLongestSearch; ++entry, ++seen) {
      const auto [other_key, process, number] = *entry;
      if (other_key != key || process != process_of(asker)) break;
      const int64_t start_ns = index_.events[number].start_ns;
      const int64_t best_ns = best == kNone ? 0 : index_.events[best].start_ns;
      if (best == kNone || (start_ns <= time_ns && (start_ns > best_ns || best_ns > time_ns)))
        best = number;
    }
    return best;
  }

 private:
  using Entry = std::tuple<int64_t, uint32_t, uint32_t>;

  uint32_t process_of(const Event& event) const { return index_.tracks[event.track].process; }

  const Index& index_;
  std::vector<Entry> entries_;
};

void link_launches(Index& index) {
  const auto role = [&](const Event& event) { return index.labels[event.label].role; };
  const auto is_on_device = [&](const Event& event) {
    return index.tracks[event.track].is_on_device;
  };
  const auto is_call = [&](const Event& event) {
    return event.correlation != kNoNumber && !is_on_device(event) && !event.is_instant &&
           (role(event) == Role::kCall || index.labels[event.label].category.empty());
  };
  const Lookup calls(index, [](const Event& event) { return event.correlation; }, is_call);
  const bool has_devices = std::any_of(index.tracks.begin(), index.tracks.end(),
                                       [](const Track& track) { return track.is_on_device; });
  const Lookup ranges(
      index, [](const Event& event) { return int64_t{event.external}; },
      [&](const Event& event) {
        return has_devices && role(event) == Role::kRange && event.external != 0 &&
               index.tracks[event.track].kind == TrackKind::kThread;
      });

  for (Event& event : index.events) {
    const bool is_annotation = is_on_device(event) && event.correlation == kNoNumber;
    const uint32_t named = event.external == 0 || !(is_call(event) || is_annotation)
                               ? kNone
                               : ranges.find(event.external, event, event.start_ns);
    if (is_call(event)) {
      // Whole microseconds leave nesting in doubt, but some files have another number as the id.
      const Event* range = named == kNone ? nullptr : &index.events[named];
      const bool is_right =
          range && range->start_ns <= event.start_ns && range->end_ns() >= event.end_ns();
      event.external = is_right ? named : event.parent;
      if (is_right && (event.parent == kNone || event.duration_ns == 0)) event.parent = named;
      while (event.external != kNone && role(index.events[event.external]) != Role::kRange) {
        event.external = index.events[event.external].parent;
      }
    } else {
      event.external = is_annotation ? named : kNone;
      if (is_annotation) event.parent = named;
      if (!is_on_device(event)) event.correlation = kNoNumber;
    }
  }
  for (Event& event : index.events) {
    if (!is_on_device(event) || event.correlation == kNoNumber) continue;
    event.parent = calls.find(event.correlation, event, event.start_ns);
    if (event.parent == kNone) continue;
    Event& call = index.events[event.parent];
    call.has_work = true;
    event.external = call.external;
    if (role(event) == Role::kWork && event.start_ns < call.start_ns)
      ++index.counts["before_launch"];
  }
}

uint32_t bind(const Index& index, const Order& order, const FlowPoint& point) {
  const auto starts_by = [&](int64_t time_ns) {
    return std::partition_point(order.begin(), order.end(), [&](uint32_t each) {
      return index.events[each].start_ns <= time_ns;
    });
  };
  if (point.binds_to_next) {
    const auto next = starts_by(point.time_ns - 1);
    return next == order.end() ? kNone : *next;
  }
  const auto after = starts_by(point.time_ns);
  uint32_t found = after == order.begin() ? kNone : after[-1];
  while (found != kNone &&
         (index.events[found].end_ns() < point.time_ns || index.events[found].is_instant)) {
    found = index.events[found].parent;
  }
  return found;
}

void link_flows(Index& index, const std::vector<Order>& groups) {
  auto& points = index.flow_points;
  // In the file's order, one search finds what the last has left in the cache.
  for (FlowPoint& point : points) {
    if (point.event == kNone)
      point.event = bind(index, groups[index.tracks[point.track].group], point);
  }
  std::stable_sort(points.begin(), points.end(), [](const FlowPoint& left, const FlowPoint& right) {
    return std::tuple(left.key, left.time_ns, !left.is_start) <
           std::tuple(right.key, right.time_ns, !right.is_start);
  });
  uint32_t source = kNone;
  bool has_start = false;
  for (size_t at = 0; at < points.size(); ++at) {
    const FlowPoint& point = points[at];
    const uint32_t event = point.event;
    if (point.is_start || at == 0 || points[at - 1].key != point.key) {
      has_start = point.is_start || point.may_start;
      source = has_start ? event : kNone;
    } else if (source == kNone || event == kNone) {
      // A flow that began before the trace has nothing to draw.
      if (has_start) ++index.counts["unbound_flow"];
    } else if (event != source) {
      // An event has room for one flow.
      Event &from = index.events[source], &to = index.events[event];
      if (!from.ends_flow && !to.begins_flow && !to.ends_flow) {
        from.begins_flow = to.ends_flow = true;
        index.flows.emplace_back(event, source);
      } else {
        ++index.counts["crowded_flow"];
      }
    }
  }
  points = {};
  std::sort(index.flows.begin(), index.flows.end());
}

}  // namespace

void link(Index& index) {
  pair_halves(index);
  {
    const std::vector<Order> groups = sort_groups(index);
    for (const Order& order : groups) {
      if (order.empty()) continue;
      const Track& track = index.tracks[index.events[order[0]].track];
      const bool is_async = track.kind == TrackKind::kAsync;
      const bool has_parents =
          is_async || track.kind == TrackKind::kThread || track.kind == TrackKind::kSamples;
      if (has_parents && !track.is_on_device) find_parents(index, order, is_async);
      find_lanes(index, order, track.is_on_device);
    }
    link_flows(index, groups);
  }
  link_launches(index);
}

}  // namespace marey::chrome
