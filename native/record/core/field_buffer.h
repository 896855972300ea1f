// Builds the fields of one record, in the order of the methods below.
#pragma once

#include "record/core/writer.h"

namespace marey {

class FieldBuffer {
 public:
  template <class T>
  void add(FieldTag tag, const T& value) {
    append(tag, &value, sizeof value);
    essential_size_ = size_;
  }

  void add_flag(FieldTag tag) {
    append(tag, "", 0);
    essential_size_ = size_;
  }

  // For what an event can do without. Returns false if there is no room.
  bool add_optional(FieldTag tag, std::string_view payload) {
    if (size_ + sizeof(FieldHeader) + payload.size() > sizeof fixed_) return false;
    if (!payload.empty()) append(tag, payload.data(), payload.size());
    return true;
  }

  // Where encoded arguments are appended.
  std::string& args() {
    if (with_args_.empty()) {
      with_args_.reserve(256);
      with_args_.assign(fixed_, size_).append(sizeof(FieldHeader), '\0');
    }
    return with_args_;
  }

  Fields fields() {
    if (with_args_.empty()) return {fixed_, size_, essential_size_};
    const auto total = static_cast<uint32_t>(with_args_.size());
    const FieldHeader header{FieldTag::kArgs, static_cast<uint16_t>(total - size_ - sizeof header)};
    std::memcpy(with_args_.data() + size_, &header, sizeof header);
    return {with_args_.data(), total, essential_size_};
  }

 private:
  void append(FieldTag tag, const void* payload, size_t length) {
    const FieldHeader header{tag, static_cast<uint16_t>(length)};
    std::memcpy(fixed_ + size_, &header, sizeof header);
    std::memcpy(fixed_ + size_ + sizeof header, payload, length);
    size_ += sizeof header + length;
  }

  uint32_t size_ = 0;
  uint32_t essential_size_ = 0;
  std::string with_args_;
  char fixed_[6144];
};

}  // namespace marey
