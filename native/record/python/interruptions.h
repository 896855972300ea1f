// A signal's handler can raise in the middle of any Python code. That error is the program's.
#pragma once

#include <Python.h>

namespace marey {

// Clears the error of code that we called. An interruption is raised again once we have returned.
void swallow_error();

}  // namespace marey
