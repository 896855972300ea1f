#include "read/recording/device_replay.h"

#include "read/lanes.h"

namespace marey {
namespace {

using DeviceWork = Survey::DeviceWork;

constexpr size_t kMostAncestors = 256;

bool is_work(Category category) {
  return category == Category::kKernel || category == Category::kMemcpy ||
         category == Category::kMemset;
}

int64_t stream_of(const DeviceWork& work) {
  return work.stream == UINT32_MAX ? -1 : int64_t{work.stream};
}

auto track_of(const DeviceWork& work) {
  return std::tuple(work.device, work.stream, work.category == Category::kSync);
}

}  // namespace

DeviceReplay::Launch* DeviceReplay::find(int64_t correlation) {
  if (!std::exchange(has_launches_, true)) {
    std::vector<int64_t> all;
    for (const DeviceWork& work : survey_.device_work) all.push_back(work.correlation);
    std::sort(all.begin(), all.end());
    all.erase(std::unique(all.begin(), all.end()), all.end());
    launches_.reserve(all.size());
    for (const int64_t each : all) launches_.push_back({each});
  }
  // Calls and records mostly come in order.
  for (size_t index = last_found_; index < std::min(last_found_ + 2, launches_.size()); ++index) {
    if (launches_[index].correlation == correlation) return &launches_[last_found_ = index];
  }
  const auto found =
      std::partition_point(launches_.begin(), launches_.end(),
                           [=](const Launch& each) { return each.correlation < correlation; });
  if (found == launches_.end() || found->correlation != correlation) return nullptr;
  return &launches_[last_found_ = found - launches_.begin()];
}

const DeviceReplay::Launch* DeviceReplay::launch_of(const DeviceWork& work) {
  const Launch* launch = find(work.correlation);
  return launch->id >= 0 ? launch : nullptr;
}

bool DeviceReplay::is_kept(const DeviceWork& work) {
  return window_.holds(work.start_ns) || launch_of(work) != nullptr;
}

void DeviceReplay::note_call(Event& call, const std::vector<Event>& around) {
  Launch found{};
  const auto outermost = around.rbegin() + std::min(around.size(), kMostAncestors);
  Launch* launch = find(call.details->call->correlation);
  for (auto outer = around.rbegin(); outer != outermost; ++outer) {
    const Category category = outer->name->category;
    if (category != Category::kOperator && category != Category::kAnnotation) continue;
    // Libraries such as NCCL open ranges inside operators, which must not take their kernels.
    const auto is_operator = [](const Event& each) {
      return each.name->category == Category::kOperator;
    };
    if (outer->is_nvtx && std::any_of(outer, outermost, is_operator)) continue;
    if (found.launcher == nullptr) {
      found.external_id = call.details->external_id = outer->id;
      found.launcher = outer->name;
    }
    if (launch == nullptr) return;
    if (category == Category::kAnnotation && found.span == nullptr) {
      found.span_id = outer->id;
      found.span = outer->name;
    }
    const Details* details = outer->details.get();
    if (details == nullptr) continue;
    if (found.module == nullptr && !details->module.empty()) {
      found.module = &*texts_.insert(details->module).first;
    }
    if (found.collective == nullptr && details->args.find("Collective name") != std::string::npos) {
      found.collective = &*texts_.insert(details->args).first;
    }
  }
  if (launch == nullptr) return;
  call.details->has_device_work = true;
  found.correlation = launch->correlation;
  found.id = call.id;
  found.start_ns = call.start_ns;
  *launch = found;
}

// As in Kineto, the innermost span is drawn again around the work that it launched on each stream.
void DeviceReplay::annotate(const DeviceWork& work, const Launch& launch) {
  const auto [entry, is_new] = annotations_.try_emplace({launch.span_id, work.device, work.stream});
  DeviceRow& row = entry->second;
  if (is_new) {
    EventName* name = names_.find(Category::kDeviceAnnotation, launch.span->text);
    const int64_t id = survey_.next_id + annotations_.size() - 1;
    row = {id, INT64_MAX,      INT64_MIN,      name,           {work.device, stream_of(work), 0},
           0,  launch.span_id, launch.span_id, launch.start_ns};
  }
  row.start_ns = std::min(row.start_ns, work.start_ns);
  row.end_ns = std::max(row.end_ns, work.end_ns);
  row.launch_ns = std::min(row.launch_ns, launch.start_ns);
}

void DeviceReplay::arrange() {
  if (std::exchange(is_arranged_, true)) return;
  for (DeviceWork& work : survey_.device_work) {
    if (work.category == Category::kSync) {
      const auto known = survey_.device_of_context.find(work.device);
      work.device = known == survey_.device_of_context.end() ? 0 : known->second;
    }
    const Launch* launch = is_work(work.category) ? launch_of(work) : nullptr;
    if (launch == nullptr) continue;
    before_launch += work.start_ns < launch->start_ns;
    if (launch->span != nullptr) annotate(work, *launch);
  }
  place_on_lanes();
}

// By 1 ns at each end, so that viewers draw it outermost, unless it would then cross a neighbour.
void DeviceReplay::widen_annotations(const std::vector<const DeviceWork*>& ordered) {
  const auto touch = [&](size_t second) {
    if (second == 0 || second == ordered.size()) return false;
    const DeviceWork &left = *ordered[second - 1], &right = *ordered[second];
    return track_of(left) == track_of(right) && right.start_ns - left.end_ns < 2;
  };
  for (size_t index = 0; index < ordered.size() && !annotations_.empty(); ++index) {
    const DeviceWork& work = *ordered[index];
    const Launch* launch = is_work(work.category) ? launch_of(work) : nullptr;
    if (launch == nullptr || launch->span == nullptr) continue;
    DeviceRow& row = annotations_.at({launch->span_id, work.device, work.stream});
    row.start_ns -= row.start_ns == work.start_ns && !touch(index);
    row.end_ns += row.end_ns == work.end_ns && !touch(index + 1);
  }
}

// Work on one stream can overlap, as a graph's branches do, and a viewer would drop it.
void DeviceReplay::place_on_lanes() {
  const auto is_earlier = [](const DeviceWork* left, const DeviceWork* right) {
    return std::tuple(track_of(*left), left->start_ns, right->end_ns, right->category) <
           std::tuple(track_of(*right), right->start_ns, left->end_ns, left->category);
  };
  std::vector<const DeviceWork*> ordered;
  for (const DeviceWork& work : survey_.device_work) {
    if (is_kept(work)) ordered.push_back(&work);
  }
  std::sort(ordered.begin(), ordered.end(), is_earlier);
  widen_annotations(ordered);

  std::vector<DeviceWork> spans;
  for (const auto& [key, row] : annotations_) {
    spans.push_back({row.id, row.start_ns, row.end_ns, 0, std::get<1>(key), std::get<2>(key),
                     Category::kDeviceAnnotation});
  }
  for (const DeviceWork& span : spans) ordered.push_back(&span);
  const auto first_span = ordered.end() - spans.size();
  std::sort(first_span, ordered.end(), is_earlier);
  std::inplace_merge(ordered.begin(), first_span, ordered.end(), is_earlier);

  Lanes extra;
  std::vector<const DeviceWork*> open;
  const auto move_aside = [&](const DeviceWork& work) {
    extra.give_back(lanes_[work.id] = extra.take(work.start_ns, false), work.end_ns);
  };
  for (size_t index = 0; index < ordered.size(); ++index) {
    const DeviceWork& work = *ordered[index];
    if (index > 0 && track_of(*ordered[index - 1]) != track_of(work)) {
      extra = {};
      open.clear();
    }
    const auto is_span = [&] { return open.back()->category == Category::kDeviceAnnotation; };
    while (!open.empty() && open.back()->end_ns <= work.start_ns) open.pop_back();
    // Work has the first claim on the stream's own lane.
    while (!open.empty() && is_span() && is_work(work.category) &&
           open.back()->end_ns < work.end_ns) {
      move_aside(*open.back());
      open.pop_back();
    }
    if (open.empty() || (is_span() && work.end_ns <= open.back()->end_ns)) {
      open.push_back(&work);
    } else {
      move_aside(work);
    }
  }
}

void DeviceReplay::add(const DeviceWork& work, EventName& name, const EventFields& fields) {
  const auto moved = lanes_.find(work.id);
  const int32_t lane = moved == lanes_.end() ? 0 : moved->second;
  DeviceRow row{work.id,
                work.start_ns,
                work.end_ns,
                &name,
                {work.device, stream_of(work), work.correlation},
                work.category == Category::kSync ? kWaitLane - lane : lane};
  json_.clear();
  json_.add_encoded(fields.args);
  if (const Launch* launch = launch_of(work)) {
    row.parent = launch->id;
    row.external_id = launch->external_id;
    row.launch_ns = launch->start_ns;
    if (is_work(work.category)) row.launcher = launch->launcher;
    if (launch->collective != nullptr && work.category == Category::kKernel) {
      json_.add_encoded(*launch->collective);
      for (const char* key :
           {"Rank", "Global rank start", "Global rank stride", "Is asynchronized op"}) {
        json_.remove(key);
      }
    }
    if (launch->module != nullptr) json_.add("Module Hierarchy", *launch->module);
  }
  if (work.category != Category::kOverhead) {
    json_.add("device", row.place.device);
    json_.add("stream", row.place.stream);
    json_.add("correlation", row.place.correlation);
  }
  if (fields.kernel) {
    const auto known = limits.find(work.device);
    const int64_t occupancy =
        describe_kernel(json_, *fields.kernel, known == limits.end() ? nullptr : &known->second);
    if (occupancy >= 0) batch_.set(kOccupancy, occupancy);
  }
  if (fields.transfer && fields.transfer->bytes != 0) batch_.set(kBytes, fields.transfer->bytes);
  if (fields.transfer && fields.transfer->from_device >= 0) json_.add("inDevice", work.device);
  if (fields.transfer) describe_transfer(json_, *fields.transfer, work.end_ns - work.start_ns);
  if (fields.wait) describe_wait(json_, *fields.wait, name.text);
  if (fields.graph) {
    json_.add("graph id", fields.graph->graph);
    json_.add("graph node id", fields.graph->node);
  }
  batch_.add(row, json_.text(""));
}

void DeviceReplay::feed(std::string_view body) {
  arrange();
  names_.begin_chunk();
  for_each_record(body, [&](const Record& record, std::string_view bytes) {
    if (record.kind() == RecordKind::kName) return names_.define(record, bytes);
    if (!is_interval(record.kind()) || next_work_ == survey_.device_work.size()) return;
    const EventFields fields = parse_fields(record, bytes);
    if (!fields.device) return;
    const DeviceWork& work = survey_.device_work[next_work_++];
    if (EventName* name = names_.of(record); name && is_kept(work)) add(work, *name, fields);
  });
}

void DeviceReplay::finish() {
  // Spans come in order of id, and so an outer one before those inside it.
  std::map<std::tuple<const EventName*, int32_t, int64_t>, const DeviceRow*> outermost;
  for (auto& [key, row] : annotations_) {
    const DeviceRow*& outer = outermost[{row.name, row.place.device, row.place.stream}];
    row.is_recursive = outer && outer->start_ns <= row.start_ns && row.end_ns <= outer->end_ns;
    if (!outer || row.end_ns > outer->end_ns) outer = &row;
    if (const auto moved = lanes_.find(row.id); moved != lanes_.end()) row.lane = moved->second;
    batch_.add(row, "{}");
  }
}

}  // namespace marey
