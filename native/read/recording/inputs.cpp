#include "read/recording/inputs.h"

#include <charconv>
#include <cmath>

#include "common/json.h"
#include "common/format.h"

namespace marey {
namespace {

struct Input {
  std::string dims = "[]", strides = "[]", type, concrete;
};

// Reading past the end gives zeros, and is noticed afterwards.
class InputReader {
 public:
  explicit InputReader(std::string_view bytes) : rest_(bytes) {}

  bool is_at_end() const { return rest_.empty(); }
  bool is_damaged() const { return is_damaged_; }

  Input input(bool is_in_list = false) {
    Input found;
    switch (number<InputTag>()) {
      case InputTag::kTensor:
        found.type = take(count());
        found.dims = list(",", [&] { return std::to_string(count()); });
        found.strides = list(",", [&] { return std::to_string(count()); });
        break;
      case InputTag::kTensorList: {
        is_damaged_ |= is_in_list;
        std::string strides;
        found.type = "TensorList";
        found.dims = list(",", [&] {
          const Input tensor = input(true);
          strides += (strides.empty() ? "" : ",") + tensor.strides;
          return tensor.dims;
        });
        found.strides = "[" + strides + "]";
        break;
      }
      case InputTag::kScalar:
        found.type = "Scalar";
        found.concrete = scalar();
        break;
      case InputTag::kScalarList:
        found.type = "ScalarList";
        found.concrete = list(", ", [&] { return scalar(); });
        break;
      case InputTag::kOther:
        break;
      default:
        is_damaged_ = true;
    }
    return found;
  }

 private:
  std::string_view take(size_t size) {
    is_damaged_ |= size > rest_.size();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <class T>
  T number() {
    const std::string_view bytes = take(sizeof(T));
    return bytes.size() == sizeof(T) ? load<T>(bytes.data()) : T{};
  }

  int64_t count() {
    uint64_t zigzag = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = number<uint8_t>();
      zigzag |= uint64_t{byte & 0x7fu} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<int64_t>(zigzag >> 1 ^ -(zigzag & 1));
  }

  template <class Item>
  std::string list(const char* separator, Item item) {
    std::string text = "[";
    for (int64_t index = 0, size = count(); index < size && !is_damaged_; ++index) {
      text.append(index == 0 ? "" : separator).append(item());
    }
    return text + "]";
  }

  // Spelled as torch prints them.
  std::string scalar() {
    switch (number<ValueTag>()) {
      case ValueTag::kTrue:
        return "True";
      case ValueTag::kFalse:
        return "False";
      case ValueTag::kInteger:
        return std::to_string(number<int64_t>());
      case ValueTag::kFloat: {
        const auto value = number<double>();
        char digits[40];
        char* end = std::to_chars(digits, digits + 39, value, std::chars_format::general, 17).ptr;
        if (std::abs(value) < 1e10 && value == std::trunc(value)) *end++ = '.';
        return {digits, end};
      }
      default:
        return "";
    }
  }

  std::string_view rest_;
  bool is_damaged_ = false;
};

}  // namespace

std::string describe_inputs(std::string_view encoded) {
  std::string dims, strides, types, concrete;
  for (InputReader reader(encoded); !reader.is_at_end();) {
    const Input input = reader.input();
    if (reader.is_damaged()) break;
    const char* separator = dims.empty() ? "" : ",";
    dims.append(separator).append(input.dims);
    strides.append(separator).append(input.strides);
    append_json_string(types.append(separator), input.type);
    append_json_string(concrete.append(separator), input.concrete);
  }
  return "\"Input Dims\":[" + dims + "],\"Input Strides\":[" + strides + "],\"Input type\":[" +
         types + "],\"Concrete Inputs\":[" + concrete + "]";
}

}  // namespace marey
