// Changes a variable while the program's other threads read the environment. setenv() frees the
// array under them, and never frees a value.
#include "record/python/module.h"
#include "record/interpreter/own_frame.h"

#include <unistd.h>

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

bool may_walk_environment(const PyCodeObject* code) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(code->co_names); ++index) {
    // The last three are how os.environ's own methods and views name their parts.
    for (const char* name : {"environ", "environb", "encodekey", "decodekey", "_mapping"}) {
      PyObject* used = PyTuple_GET_ITEM(code->co_names, index);
      if (PyUnicode_CompareWithASCIIString(used, name) == 0) return true;
    }
  }
  return false;
}

// os.environ lists its keys first, and raises KeyError for one that has gone meanwhile.
bool may_another_thread_be_walking() {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread != nullptr; thread = PyThreadState_Next(thread)) {
    if (thread == PyThreadState_Get() || !OwnFrame::can_read(thread)) continue;
    int depth = 0;
    for (OwnFrame frame(thread); frame && depth < 2; frame = frame.caller()) {
      if (frame.code() != nullptr && may_walk_environment(frame.code())) return true;
      depth += frame.code() != nullptr;
    }
  }
  return false;
}

PyObject* set_variable(PyObject*, PyObject* args) {
  PyObject *variables, *name;
  const char* value = nullptr;
  if (!PyArg_ParseTuple(args, "O!S|y", &PyDict_Type, &variables, &name, &value)) return nullptr;
  const bool is_emptied = value == nullptr && may_another_thread_be_walking();
  if (is_emptied) value = "";
  set_in_process(PyBytes_AS_STRING(name), value);
  if (value != nullptr) {
    PyObject* bytes = PyBytes_FromString(value);
    if (bytes != nullptr) PyDict_SetItem(variables, name, bytes);
    Py_XDECREF(bytes);
  } else if (PyDict_Contains(variables, name) == 1) {
    PyDict_DelItem(variables, name);
  }
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(is_emptied);
}

PyMethodDef environment_functions[] = {{"set_variable", set_variable, METH_VARARGS, nullptr}, {}};

}  // namespace

bool add_environment(PyObject* module) {
  return PyModule_AddFunctions(module, environment_functions) == 0;
}

}  // namespace marey
