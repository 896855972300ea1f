// Changes a variable while the program's other threads read the environment. setenv() frees the
// array under them, and never frees a value.
#include "record/python/module.h"

#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace marey {
namespace {

// A reader in native code has until this many more changes to finish with what it saw.
constexpr size_t kChangesKept = 256;

struct Change {
  std::vector<char*> entries;
  std::vector<char> replaced;
};

void set_in_process(const std::string& name, const char* value) {
  static auto& changes = *new std::deque<Change>;
  static auto& own_entries = *new std::map<std::string, std::vector<char>>;
  const std::string prefix = name + "=";
  Change& change = changes.emplace_back();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, prefix.c_str(), prefix.size()) != 0) change.entries.push_back(*entry);
  }
  std::vector<char>& own = own_entries[name];
  change.replaced.swap(own);
  if (value != nullptr) {
    const std::string text = prefix + value;
    own.assign(text.c_str(), text.c_str() + text.size() + 1);
    change.entries.push_back(own.data());
  }
  change.entries.push_back(nullptr);
  change.entries.shrink_to_fit();
  __atomic_store_n(&environ, change.entries.data(), __ATOMIC_RELEASE);
  if (changes.size() > kChangesKept) changes.pop_front();
}

// Returns whether it removed the variable, which it does only if no other thread could be copying
// os.environ. The GIL keeps one from starting between the test and the removal.
PyObject* set_variable(PyObject*, PyObject* args) {
  PyObject *variables, *name;
  const char* value;
  int remove;
  if (!PyArg_ParseTuple(args, "O!Syp", &PyDict_Type, &variables, &name, &value, &remove)) {
    return nullptr;
  }
  PyThreadState* own = PyThreadState_Get();
  const bool is_alone =
      PyInterpreterState_ThreadHead(own->interp) == own && PyThreadState_Next(own) == nullptr;
  if (remove && is_alone) value = nullptr;
  set_in_process(PyBytes_AS_STRING(name), value);
  if (value != nullptr) {
    PyObject* bytes = PyBytes_FromString(value);
    if (bytes != nullptr) PyDict_SetItem(variables, name, bytes);
    Py_XDECREF(bytes);
  } else if (PyDict_Contains(variables, name) == 1) {
    PyDict_DelItem(variables, name);
  }
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(value == nullptr);
}

PyMethodDef environment_functions[] = {{"set_variable", set_variable, METH_VARARGS, nullptr}, {}};

}  // namespace

bool add_environment(PyObject* module) {
  return PyModule_AddFunctions(module, environment_functions) == 0;
}

}  // namespace marey
