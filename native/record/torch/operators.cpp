// Passes the names and times of torch's operators to the recorder.
#include "records.h"

MAREY_EXPORT void marey_attach() {
  const auto on_start = [](const at::RecordFunction& record) { return start(record, api->begin); };
  if (handle == 0) handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end));
}
