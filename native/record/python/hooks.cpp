// The recorder's side of record/hooks/hooks.h.
#include "record/interpreter/annotations.h"
#include "record/gpu/back_ends.h"
#include "record/python/module.h"

namespace marey {
namespace {

const HookSink sink{[] { return is_wanted(kNvtx); }, begin_annotation, end_annotation,
                    reinterpret_cast<void*>(rocprofiler::configure)};

PyObject* connect_hooks(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  void* library = dlopen(path, RTLD_LAZY);
  void* connect = library == nullptr ? nullptr : dlsym(library, kConnectHooks);
  if (connect == nullptr) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  reinterpret_cast<ConnectHooks>(connect)(&sink);
  Py_RETURN_NONE;
}

PyMethodDef hooks_functions[] = {{"connect_hooks", connect_hooks, METH_VARARGS, nullptr}, {}};

}  // namespace

bool add_hooks(PyObject* module) { return PyModule_AddFunctions(module, hooks_functions) == 0; }

}  // namespace marey
