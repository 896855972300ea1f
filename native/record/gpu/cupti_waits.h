// Makes the rows for waits out of the calls that wait. CUPTI has records for them too, but those
// count every query as a wait, and bring with them a record of each event, whose timing on the GPU
// can make one stream wait for another.
#pragma once

#include "record/gpu/calls.h"
#include "record/gpu/cupti_abi.h"

namespace marey::cupti {

// As a call that records an event returns.
void note_recorded_event(const CallSite& site, const CallbackData& data);
void begin_wait(const CallSite& site);
void end_wait(const CallSite& site, const CallbackData& data);

}  // namespace marey::cupti
