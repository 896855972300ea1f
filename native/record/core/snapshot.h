// Copies a recording file from outside, while its writer runs on, hangs, or is gone.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace marey {

// Leaves out the event chunks that were sealed before `sealed_from_ms`. `note` is added to the
// copy's notes, unless it is empty. Throws std::system_error.
void copy_snapshot(int source, int target, uint32_t sealed_from_ms, std::string_view note);

// The same between paths. `target` appears only once it is whole.
void write_snapshot(const std::string& source, const std::string& target, std::string_view note);

}  // namespace marey
