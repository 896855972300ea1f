#include "common/columns.h"

#include <algorithm>
#include <cstring>

#include "common/arrow.h"
#include "common/extension.h"

namespace marey {
namespace {

constexpr int64_t kNullable = 2;

template <class Node>
void release(Node* node) {
  node->release = nullptr;
  delete static_cast<ColumnData*>(node->private_data);
}

template <class Node>
PyObject* to_capsule(const Node& node, const char* name) {
  return PyCapsule_New(new Node(node), name, [](PyObject* capsule) {
    auto* held = static_cast<Node*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
    if (held->release != nullptr) held->release(held);
    delete held;
  });
}

}  // namespace

ColumnData Bits::take_column(const char* name) {
  const auto own = std::make_shared<Bits>(std::move(*this));
  return {name, "b", 0, {nullptr, own->bytes_.data()}, own};
}

void Integers::grow(size_t rows) {
  values_.resize(std::max(rows, values_.size() * 2));
  valid_.resize(values_.size() / 8 + 1);
}

ColumnData Integers::take_column(const char* name, size_t rows) {
  if (values_.size() < rows) grow(rows);
  const auto nulls = static_cast<int64_t>(rows - set_count_);
  const auto own = std::make_shared<Integers>(std::move(*this));
  return {name, "l", nulls, {nulls == 0 ? nullptr : own->valid_.data(), own->values_.data()}, own};
}

TextView Texts::store(std::string_view text) {
  TextView view{static_cast<uint32_t>(text.size()), {}};
  if (text.size() <= sizeof view.rest) {
    text.copy(view.rest, text.size());
    return view;
  }
  const auto offset = static_cast<uint32_t>(data_.size());
  text.copy(view.rest, 4);
  std::memcpy(view.rest + 8, &offset, sizeof offset);
  data_ += text;
  return view;
}

ColumnData Texts::take_column(const char* name) {
  data_size_ = data_.size();
  const auto own = std::make_shared<Texts>(std::move(*this));
  return {name, "vu", 0, {nullptr, own->views_.data(), own->data_.data(), &own->data_size_}, own};
}

PyObject* export_columns(std::vector<ColumnData> columns, size_t rows) {
  PyObject* list = PyList_New(0);
  for (ColumnData& each : columns) {
    auto* column = new ColumnData(std::move(each));
    const ArrowSchema schema{.format = column->format,
                             .name = column->name,
                             .flags = kNullable,
                             .release = release<ArrowSchema>};
    const ArrowArray array{.length = static_cast<int64_t>(rows),
                           .null_count = column->null_count,
                           .buffer_count = static_cast<int64_t>(column->buffers.size()),
                           .buffers = column->buffers.data(),
                           .release = release<ArrowArray>,
                           .private_data = column};
    append(list, Py_BuildValue("(NN)", to_capsule(schema, "arrow_schema"),
                               to_capsule(array, "arrow_array")));
  }
  return list;
}

}  // namespace marey
