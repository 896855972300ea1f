#include "read/chrome/rows.h"

#include <algorithm>

#include "common/columns.h"
#include "common/extension.h"

namespace marey::chrome {
namespace {

// Stores each label's text once.
struct LabelColumns {
  Texts name, category;
  std::unordered_map<uint32_t, std::pair<TextView, TextView>> views;

  void push(const Index& index, uint32_t label) {
    const auto [entry, is_new] = views.try_emplace(label);
    if (is_new) {
      entry->second = {name.store(index.labels[label].name),
                       category.store(index.labels[label].category)};
    }
    name.push(entry->second.first);
    category.push(entry->second.second);
  }
};

struct Columns {
  Integers id, parent_id, track, lane, start_ns, duration_ns, self_ns;
  Integers correlation, flow_id, external_id, launch_ns;
  LabelColumns label, launcher;
  Texts args;
  Bits finished, recursive;
  size_t rows = 0;

  void add(const Index& index, uint32_t number, std::string_view own_args);
  void add_links(const Index& index, const Event& event);
};

void Columns::add_links(const Index& index, const Event& event) {
  if (event.correlation != kNoNumber) correlation.set(rows, event.correlation);
  if (event.external != kNone) external_id.set(rows, event.external);
  if (event.has_work) launch_ns.set(rows, event.start_ns);
  if (!index.tracks[event.track].is_on_device || event.parent == kNone) return;
  launch_ns.set(rows, index.events[event.parent].start_ns);
  if (event.external != kNone && index.labels[event.label].role == Role::kWork) {
    launcher.name.fill_to(rows);
    launcher.category.fill_to(rows);
    launcher.push(index, index.events[event.external].label);
  }
}

void Columns::add(const Index& index, uint32_t number, std::string_view own_args) {
  const Event& event = index.events[number];
  id.set(rows, number);
  if (event.parent != kNone) parent_id.set(rows, event.parent);
  track.set(rows, event.track);
  lane.set(rows, event.lane);
  start_ns.set(rows, event.start_ns);
  duration_ns.set(rows, event.duration_ns);
  self_ns.set(rows, event.self_ns);
  finished.push(event.is_finished);
  recursive.push(event.is_recursive);
  label.push(index, event.label);
  add_links(index, event);
  if (event.begins_flow) flow_id.set(rows, number);
  if (event.ends_flow) {
    const auto& flows = index.flows;
    flow_id.set(rows, std::lower_bound(flows.begin(), flows.end(), std::pair(number, 0u))->second);
  }
  std::string joined;
  if (const auto late = index.late_args_of.find(number); late != index.late_args_of.end()) {
    const std::string& more = index.late_args[late->second];
    const bool are_both_needed = !own_args.empty() && own_args != more;
    joined = are_both_needed
                 ? std::string(own_args.substr(0, own_args.size() - 1)) + "," + more.substr(1)
                 : more;
    own_args = joined;
  }
  args.push(args.store(own_args.empty() ? "{}" : own_args));
  ++rows;
}

}  // namespace

PyObject* rows_of(const Index& index, size_t block, uint32_t process, std::string_view args) {
  Columns all;
  const size_t first = index.blocks[block].first_event;
  const size_t end =
      block + 1 < index.blocks.size() ? index.blocks[block + 1].first_event : index.events.size();
  const int error = run_without_gil([&] {
    const auto is_wanted = [&](const Event& event) {
      return index.tracks[event.track].process == process;
    };
    size_t rows = 0, bytes = 0;
    for (size_t number = first; number < end; ++number) {
      if (const Event& event = index.events[number]; is_wanted(event))
        ++rows, bytes += event.args_size;
    }
    for (Integers* column : {&all.id, &all.track, &all.lane, &all.start_ns, &all.duration_ns,
                             &all.self_ns, &all.parent_id}) {
      column->reserve(rows);
    }
    for (Texts* column : {&all.label.name, &all.label.category, &all.args}) column->reserve(rows);
    all.args.reserve_bytes(bytes);
    for (size_t number = first; number < end; ++number) {
      const Event& event = index.events[number];
      const std::string_view own = args.substr(0, event.args_size);
      args.remove_prefix(own.size());
      if (is_wanted(event)) all.add(index, number, own);
    }
  });
  if (error != 0) return PyErr_NoMemory();
  if (all.rows == 0) Py_RETURN_NONE;

  std::vector<ColumnData> columns{
      all.label.name.take_column("name"), all.label.category.take_column("category"),
      all.args.take_column("args"), all.finished.take_column("finished"),
      all.recursive.take_column("recursive")};
  const std::pair<const char*, Integers*> integers[] = {{"id", &all.id},
                                                        {"parent_id", &all.parent_id},
                                                        {"track", &all.track},
                                                        {"lane", &all.lane},
                                                        {"start_ns", &all.start_ns},
                                                        {"duration_ns", &all.duration_ns},
                                                        {"self_ns", &all.self_ns},
                                                        {"correlation", &all.correlation},
                                                        {"flow_id", &all.flow_id},
                                                        {"external_id", &all.external_id},
                                                        {"launch_ns", &all.launch_ns}};
  for (const auto& [name, column] : integers) {
    if (!column->empty()) columns.push_back(column->take_column(name, all.rows));
  }
  if (!all.launcher.views.empty()) {
    all.launcher.name.fill_to(all.rows);
    all.launcher.category.fill_to(all.rows);
    columns.push_back(all.launcher.name.take_column("launcher"));
    columns.push_back(all.launcher.category.take_column("launcher_category"));
  }
  return export_columns(std::move(columns), all.rows);
}

}  // namespace marey::chrome
