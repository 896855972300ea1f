// In C, because CPython's internal headers do not compile as C++.
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif

#include "record/interpreter/frame_layout.h"

const struct FrameLayout marey_frame_layout = {
    .size = offsetof(_PyInterpreterFrame, localsplus),
#if PY_VERSION_HEX >= 0x030d0000
    .code = offsetof(_PyInterpreterFrame, f_executable),
#else
    .code = offsetof(_PyInterpreterFrame, f_code),
#endif
    .previous = offsetof(_PyInterpreterFrame, previous),
    .globals = offsetof(_PyInterpreterFrame, f_globals),
    .owner = offsetof(_PyInterpreterFrame, owner),
    .owned_by_generator = FRAME_OWNED_BY_GENERATOR,
    .first_shim_owner = FRAME_OWNED_BY_FRAME_OBJECT + 1,
};
