#include "decoder/columns.h"

#include <algorithm>
#include <cstring>

#include "decoder/arrow.h"

namespace marey {
namespace {

constexpr int64_t kNullable = 2;

struct Exported {
  std::shared_ptr<void> owner;
  std::vector<ColumnData> columns;
  std::vector<ArrowSchema> schemas;
  std::vector<ArrowArray> arrays;
  std::vector<ArrowSchema*> schema_pointers;
  std::vector<ArrowArray*> array_pointers;
  const void* no_validity = nullptr;
};

// The consumer may move a child out and release it later, so each node keeps the whole alive.
template <class Node>
void release(Node* node) {
  for (int64_t index = 0; index < node->child_count; ++index) {
    Node* child = node->children[index];
    if (child->release != nullptr) child->release(child);
  }
  node->release = nullptr;
  delete static_cast<std::shared_ptr<Exported>*>(node->private_data);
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

void Integers::grow(size_t rows) {
  values_.resize(std::max(rows, values_.size() * 2));
  valid_.resize(values_.size() / 8 + 1);
}

ColumnData Integers::as_column(const char* name, size_t rows) {
  if (values_.size() < rows) grow(rows);
  const auto nulls = static_cast<int64_t>(rows - set_count_);
  return {name, "l", nulls, {nulls == 0 ? nullptr : valid_.data(), values_.data()}};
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

ColumnData Texts::as_column(const char* name) {
  data_size_ = data_.size();
  return {name, "vu", 0, {nullptr, views_.data(), data_.data(), &data_size_}};
}

PyObject* export_columns(std::vector<ColumnData> columns, size_t rows,
                         std::shared_ptr<void> owner) {
  const auto all = std::make_shared<Exported>();
  all->owner = std::move(owner);
  all->columns = std::move(columns);
  const auto length = static_cast<int64_t>(rows);
  const auto count = static_cast<int64_t>(all->columns.size());
  const auto hold = [&] { return new std::shared_ptr<Exported>(all); };
  for (ColumnData& column : all->columns) {
    all->schemas.push_back({column.format, column.name, nullptr, kNullable, 0, nullptr, nullptr,
                            release<ArrowSchema>, hold()});
    all->arrays.push_back({length, column.null_count, 0,
                           static_cast<int64_t>(column.buffers.size()), 0, column.buffers.data(),
                           nullptr, nullptr, release<ArrowArray>, hold()});
  }
  for (ArrowSchema& schema : all->schemas) all->schema_pointers.push_back(&schema);
  for (ArrowArray& array : all->arrays) all->array_pointers.push_back(&array);
  const ArrowSchema schema{
      "+s",  "", nullptr, 0, count, all->schema_pointers.data(), nullptr, release<ArrowSchema>,
      hold()};
  const ArrowArray array{length,
                         0,
                         0,
                         1,
                         count,
                         &all->no_validity,
                         all->array_pointers.data(),
                         nullptr,
                         release<ArrowArray>,
                         hold()};
  return Py_BuildValue("(NN)", to_capsule(schema, "arrow_schema"),
                       to_capsule(array, "arrow_array"));
}

}  // namespace marey
