#pragma once

#include <Python.h>

namespace marey {

// write_rows(stream, literals, formats, write) fills a template in once for each row of an Arrow
// stream, and hands the text to `write` in pieces of whole rows. The template is the literals with
// one column between each two. A column's format is one letter: `i` an integer, `u` nanoseconds as
// microseconds, `s` text as a JSON string, `r` text as it is, and `m` the members of a JSON object,
// after a comma if it has any.
PyObject* write_rows(PyObject* module, PyObject* args);

}  // namespace marey
