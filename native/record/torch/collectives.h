// Describes a collective with the keys that Kineto uses.
#pragma once

#include "encoding.h"

#ifdef MAREY_COLLECTIVES
#include <torch/csrc/profiler/util.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <charconv>

namespace {

void add_up_tensors(const c10::IValue& value, int64_t& elements, at::ScalarType& type) {
  if (value.isTensor() && value.toTensor().defined()) {
    elements += value.toTensor().numel();
    type = value.toTensor().scalar_type();
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_up_tensors(item, elements, type);
  }
}

// Every back end goes through these operators. Their tensors come before the group, outputs first.
void put_c10d_operator(std::string_view name, c10::ArrayRef<const c10::IValue> inputs,
                       Encoder& args) {
  const auto holder = std::find_if(inputs.begin(), inputs.end(),
                                   [](const c10::IValue& input) { return input.isCustomClass(); });
  if (holder == inputs.end()) return;
  const auto group = holder->toCustomClass<c10d::ProcessGroup>();
  int64_t out_elements = 0, in_elements = 0;
  at::ScalarType type = at::ScalarType::Undefined;
  if (holder != inputs.begin()) {
    add_up_tensors(inputs.front(), out_elements, type);
    add_up_tensors(holder[-1], in_elements, type);
  }
  if (name.back() == '_') name.remove_suffix(1);
  args.put_argument("Collective name", name);
  args.put_argument("In msg nelems", in_elements);
  args.put_argument("Out msg nelems", out_elements);
  args.put_argument("dtype", c10::toString(type));
  args.put_argument("Rank", group->getRank());
  args.put_argument("Group size", group->getSize());
  args.put_argument("Process Group Name", group->getGroupName());
  args.put_argument("Process Group Description", group->getGroupDesc());
}

// NCCL's back end also opens a range of its own, which torch describes as JSON values.
void put_nccl_range(const at::RecordFunction& record, Encoder& args) {
  for (const auto& [key, json] : torch::profiler::impl::saveNcclMeta(record)) {
    int64_t number;
    const char* end = json.data() + json.size();
    if (!json.empty() && std::from_chars(json.data(), end, number).ptr == end) {
      args.put_argument(key, number);
    } else {
      const size_t quotes = json.size() >= 2 && json.front() == '"';
      args.put_argument(key, std::string_view(json).substr(quotes, json.size() - 2 * quotes));
    }
  }
}

void put_collective(const at::RecordFunction& record, const char* name, Encoder& args) {
  if (record.isNcclMeta()) {
    put_nccl_range(record, args);
  } else if (name[0] == 'c' && std::strncmp(name, "c10d::", 6) == 0) {
    put_c10d_operator(name + 6, record.inputs(), args);
  }
}

}  // namespace
#else
namespace {
void put_collective(const at::RecordFunction&, const char*, Encoder&) {}
}  // namespace
#endif
