#pragma once

#include <Python.h>

namespace marey {

// write_packets(stream, write) encodes each row of an Arrow stream as a Perfetto track event, and
// hands the packets to `write` in pieces. The columns are the integers time, type and track, and
// the texts name, category, args and flows. `args` is a JSON object, or a counter's number. `flows`
// is ids with spaces between them. Each call starts its tables of interned names afresh.
PyObject* write_packets(PyObject* module, PyObject* args);

}  // namespace marey
