// Takes apart the text of a JSON object. Bad text gives odd members, but is never read past.
#pragma once

#include <string>
#include <string_view>

namespace marey {

class JsonMembers {
 public:
  explicit JsonMembers(std::string_view object)
      : rest_(object.substr(0, 1) == "{" ? object.substr(1) : std::string_view()) {}

  // Both are still JSON, so strings have their quotes.
  bool next(std::string_view& key, std::string_view& value);

 private:
  std::string_view take_value();

  std::string_view rest_;
};

// The text of a JSON string. It may lie in `buffer`.
std::string_view unquoted(std::string_view json, std::string& buffer);

}  // namespace marey
