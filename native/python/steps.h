#pragma once

#include "recorder/events.h"

namespace marey {

// Notes that the capture's current step begins now. Needs the GIL.
void mark_step(Capture& capture, bool is_recorded);

}  // namespace marey
