// Linked events as Arrow columns.
#pragma once

#include <unordered_map>

#include "common/columns.h"
#include "read/linker/linker.h"

namespace marey::linker {

// Stores each label's text once.
struct LabelColumns {
  Texts name, category;
  std::unordered_map<uint32_t, std::pair<TextView, TextView>> views;

  void push(const EventTable& table, uint32_t label) {
    const auto [entry, is_new] = views.try_emplace(label);
    if (is_new) {
      entry->second = {name.store(table.labels[label].name),
                       category.store(table.labels[label].category)};
    }
    name.push(entry->second.first);
    category.push(entry->second.second);
  }
};

class LinkedColumns {
 public:
  void reserve(size_t count);
  void add(const EventTable& table, uint32_t number);
  std::vector<ColumnData> take();

  size_t rows = 0;

 private:
  void add_links(const EventTable& table, const Event& event);

  Integers id, parent_id, track, lane, start_ns, duration_ns, self_ns;
  Integers correlation, flow_id, external_id, launch_ns;
  LabelColumns label, launcher;
  Bits finished, recursive;
};

}  // namespace marey::linker
