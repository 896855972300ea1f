#pragma once

#include <Python.h>

#include "read/chrome/index.h"

namespace marey::chrome {

// One block's events of one process, as Arrow capsules, or None. `args` is that block's text.
PyObject* rows_of(const Index& index, size_t block, uint32_t process, std::string_view args);

}  // namespace marey::chrome
