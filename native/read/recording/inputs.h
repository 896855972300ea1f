#pragma once

#include <string>
#include <string_view>

namespace marey {

// Turns an inputs field into Kineto's four arguments, as JSON members without the braces.
std::string describe_inputs(std::string_view encoded);

}  // namespace marey
