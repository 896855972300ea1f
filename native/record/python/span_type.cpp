// marey.span as a Python type.
#include "record/python/module.h"
#include "record/python/span.h"

#include <algorithm>

namespace marey {
namespace {

PyTypeObject span_type =
    blank_type("marey.span", sizeof(Span), Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE);

Span* as_span(PyObject* object) { return reinterpret_cast<Span*>(object); }

// Keeps freed objects of one type for reuse. The GIL guards it.
template <class T>
class FreeList {
 public:
  MAREY_HOT T* take() {
    if (count_ == 0) return nullptr;
    T* object = objects_[--count_];
    Py_SET_REFCNT(object, 1);
    return object;
  }
  MAREY_HOT bool give(T* object) {
    if (count_ == kLength) return false;
    objects_[count_++] = object;
    return true;
  }

 private:
#ifdef Py_REF_DEBUG
  static constexpr int kLength = 0;
#else
  static constexpr int kLength = 64;
#endif
  T* objects_[kLength + 1];
  int count_ = 0;
};

FreeList<Span> free_spans;

MAREY_HOT Span* new_span(PyObject* name) {
  Span* span = free_spans.take();
  if (__builtin_expect(span == nullptr, 0)) {
    span = PyObject_GC_New(Span, &span_type);
    if (span == nullptr) return nullptr;
    span->keys = span->values = nullptr;
    span->run = {};
    span->outer_runs = nullptr;
    span->is_tracked = false;
  }
  span->name = Py_NewRef(name);
  return span;
}

void replace_args(Span* span, PyObject* keys, PyObject* values) {
  PyObject* old_keys = std::exchange(span->keys, keys);
  PyObject* old_values = std::exchange(span->values, values);
  Py_XDECREF(old_keys);
  Py_XDECREF(old_values);
}

PyObject* construct(PyObject*, PyObject* const* args, size_t flags, PyObject* keys) {
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  const bool is_plain = count == 1 && PyUnicode_Check(args[0]);
  if (__builtin_expect(!is_plain, 0) && !check_name("span", args, count, 1)) return nullptr;
  Span* span = new_span(args[0]);
  if (span == nullptr || keys == nullptr) return reinterpret_cast<PyObject*>(span);

  PyObject* values = PyTuple_New(PyTuple_GET_SIZE(keys));
  if (values == nullptr) {
    Py_DECREF(span);
    return nullptr;
  }
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(keys); ++index) {
    PyTuple_SET_ITEM(values, index, Py_NewRef(args[1 + index]));
  }
  replace_args(span, Py_NewRef(keys), values);
  track(span);
  return &span->ob_base;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(as_span(self)->values);
  Py_VISIT(as_span(self)->run.late_args);
  Py_VISIT(as_span(self)->run.offer);
  Py_VISIT(as_span(self)->run.observed);
  if (as_span(self)->outer_runs == nullptr) return 0;
  for (const Run& run : *as_span(self)->outer_runs) {
    Py_VISIT(run.late_args);
    Py_VISIT(run.observed);
  }
  return 0;
}

int clear(PyObject* self) {
  replace_args(as_span(self), nullptr, nullptr);
  Py_CLEAR(as_span(self)->run.late_args);
  Py_CLEAR(as_span(self)->run.offer);
  Py_CLEAR(as_span(self)->run.observed);
  return 0;
}

// A run that was never ended stays unfinished in the recording.
void release_everything(Span* span) {
  if (std::exchange(span->is_tracked, false)) PyObject_GC_UnTrack(span);
  replace_args(span, nullptr, nullptr);
  set_run_aside(span);
  const std::unique_ptr<std::vector<Run>> runs(std::exchange(span->outer_runs, nullptr));
  for (const Run& run : *runs) {
    Py_XDECREF(run.offer);
    Py_XDECREF(run.late_args);
    Py_XDECREF(run.observed);
  }
}

void dealloc_span(PyObject* self) {
  Span* span = as_span(self);
  if (__builtin_expect(span->run.state != Run::kIdle, 0)) {
    release_everything(span);
  } else if (std::exchange(span->is_tracked, false)) {
    PyObject_GC_UnTrack(span);
    replace_args(span, nullptr, nullptr);
  }
  Py_DECREF(span->name);
  if (!free_spans.give(span)) PyObject_GC_Del(span);
}

MAREY_HOT PyObject* enter(Span* span) {
  if (span->run.state == Run::kOpen && !span->run.is_in_block) {
    span->run.is_in_block = true;  // `with span.start():` is one run, not two.
  } else {
    begin_span(span, true);
  }
  return Py_NewRef(span);
}

MAREY_HOT PyObject* exit(Span* span) {
  Run& run =
      __builtin_expect(span->outer_runs == nullptr, 1) ? span->run : run_of_caller(span, true);
  run.is_in_block = false;
  if (__builtin_expect(run.state != Run::kAwaitingFuture, 1)) {
    end_span(span, run, false);
  } else if (run.offer != nullptr) {
    withdraw_as_parent(std::exchange(run.offer, nullptr));
  }
  Py_RETURN_NONE;
}

// `with` binds __enter__ and __exit__ on every entry. Ordinary bound methods would be half of a
// span's cost; these come from a free list and are not tracked by the collector.
struct BlockMethod {
  PyObject ob_base;
  vectorcallfunc call;
  Span* span;  // Null on the class itself.
};

PyTypeObject block_method_type =
    blank_type("marey.span_method", sizeof(BlockMethod), Py_TPFLAGS_HAVE_VECTORCALL);
FreeList<BlockMethod> free_methods;

template <PyObject* (*action)(Span*)>
PyObject* call_block_method(PyObject* self, PyObject* const* args, size_t flags, PyObject*) {
  Span* span = reinterpret_cast<BlockMethod*>(self)->span;
  if (__builtin_expect(span == nullptr, 0)) {
    if (PyVectorcall_NARGS(flags) == 0 || !Py_IS_TYPE(args[0], &span_type)) {
      return PyErr_Format(PyExc_TypeError, "this method needs a marey.span as its first argument");
    }
    span = as_span(args[0]);
  }
  return action(span);
}

MAREY_HOT PyObject* new_block_method(vectorcallfunc call, Span* span) {
  BlockMethod* method = free_methods.take();
  if (__builtin_expect(method == nullptr, 0))
    method = PyObject_New(BlockMethod, &block_method_type);
  if (method == nullptr) return nullptr;
  method->call = call;
  method->span = span;
  Py_XINCREF(span);
  return &method->ob_base;
}

PyObject* bind_block_method(PyObject* self, PyObject* object, PyObject*) {
  if (object == nullptr || !Py_IS_TYPE(object, &span_type)) return Py_NewRef(self);
  return new_block_method(reinterpret_cast<BlockMethod*>(self)->call, as_span(object));
}

void dealloc_block_method(PyObject* self) {
  auto* method = reinterpret_cast<BlockMethod*>(self);
  Span* span = method->span;
  if (!free_methods.give(method)) PyObject_Free(method);
  Py_XDECREF(span);
}

PyObject* start(PyObject* self, PyObject*) {
  Span* span = as_span(self);
  if (span->run.state != Run::kOpen) begin_span(span, false);
  return Py_NewRef(self);
}

PyObject* end(PyObject* self, PyObject*) {
  Run& run = run_of_caller(as_span(self));
  end_span(as_span(self), run, run.state == Run::kAwaitingFuture);
  Py_RETURN_NONE;
}

bool merge_into_args(Span* span, PyObject* more) {
  PyObject* args = args_as_dict(span);
  PyObject* list = args && PyDict_Update(args, more) == 0 ? PyDict_Values(args) : nullptr;
  PyObject* values = list ? PyList_AsTuple(list) : nullptr;
  PyObject* keys = values ? PySequence_Tuple(args) : nullptr;
  if (keys != nullptr) replace_args(span, keys, Py_NewRef(values));
  for (PyObject* object : {args, list, values}) Py_XDECREF(object);
  return keys != nullptr;
}

PyObject* set(PyObject* self, PyObject* positional, PyObject* more) {
  if (PyTuple_GET_SIZE(positional) != 0) {
    return PyErr_Format(PyExc_TypeError, "span.set() takes keyword arguments, as in set(rows=128)");
  }
  Span* span = as_span(self);
  if (more == nullptr) return Py_NewRef(self);
  track(span);
  if (span->run.state == Run::kIdle) return merge_into_args(span, more) ? Py_NewRef(self) : nullptr;

  PyObject* copy = PyDict_Copy(more);
  if (copy == nullptr) return nullptr;
  Run& run = run_of_caller(span);
  if (run.state != Run::kIdle && run.late_args == nullptr) {
    run.late_args = copy;
    return Py_NewRef(self);
  }
  const bool failed = run.late_args != nullptr && PyDict_Update(run.late_args, copy) != 0;
  Py_DECREF(copy);
  return failed ? nullptr : Py_NewRef(self);
}

PyObject* copy(PyObject* self, PyObject*) {
  Span* span = new_span(as_span(self)->name);
  if (span != nullptr && as_span(self)->keys != nullptr) {
    replace_args(span, Py_NewRef(as_span(self)->keys), Py_NewRef(as_span(self)->values));
    track(span);
  }
  return reinterpret_cast<PyObject*>(span);
}

PyObject* await_future(PyObject* self, PyObject*) {
  static uint32_t last_ticket = 0;
  Py_DECREF(start(self, nullptr));
  Run& run = run_of_caller(as_span(self));
  run.state = Run::kAwaitingFuture;
  run.ticket = ++last_ticket;
  if (run.token.captures != 0) write_on_behalf(this_thread(), RecordKind::kDetach, run.token, {});
  return Py_BuildValue("(IO)", run.ticket, run.token.captures != 0 ? Py_True : Py_False);
}

PyObject* end_awaited(PyObject* self, PyObject* number) {
  const unsigned long ticket = PyLong_AsUnsignedLong(number);
  if (PyErr_Occurred()) return nullptr;
  Span* span = as_span(self);
  const auto awaits = [&](const Run& run) {
    return run.state == Run::kAwaitingFuture && run.ticket == ticket;
  };
  if (awaits(span->run)) {
    end_span(span, span->run, true);
  } else if (span->outer_runs != nullptr) {
    const auto run = std::find_if(span->outer_runs->begin(), span->outer_runs->end(), awaits);
    if (run != span->outer_runs->end()) end_span(span, *run, true);
  }
  Py_RETURN_NONE;
}

// What is not done once per event is written in Python.
PyObject* call_helper(const char* function, PyObject* self, PyObject* args, PyObject* keywords) {
  PyObject* module = PyImport_ImportModule("marey.capture.spans");
  PyObject* helper = module ? PyObject_GetAttrString(module, function) : nullptr;
  PyObject* bound = helper ? PyMethod_New(helper, self) : nullptr;
  PyObject* result = bound ? PyObject_Call(bound, args, keywords) : nullptr;
  for (PyObject* object : {module, helper, bound}) Py_XDECREF(object);
  return result;
}

PyObject* decorate(PyObject* self, PyObject* args, PyObject* keywords) {
  return call_helper("decorate", self, args, keywords);
}

PyObject* end_on(PyObject* self, PyObject* args, PyObject* keywords) {
  return call_helper("end_on", self, args, keywords);
}

PyObject* reduce(PyObject* self, PyObject*) {
  PyObject* args = Py_BuildValue("(ON)", as_span(self)->name, args_as_dict(as_span(self)));
  PyObject* result = args ? call_helper("reduce", self, args, nullptr) : nullptr;
  Py_XDECREF(args);
  return result;
}

PyObject* repr(PyObject* self) {
  return PyUnicode_FromFormat("marey.span(%R)", as_span(self)->name);
}

PyMethodDef span_methods[] = {
    {"start", start, METH_NOARGS, "start($self, /)\n--\n\nBegins the span, and returns it."},
    {"end", end, METH_NOARGS,
     "end($self, /)\n--\n\nEnds the span, from any thread. A second call does nothing."},
    {"end_on", as_method(end_on), METH_VARARGS | METH_KEYWORDS,
     "end_on($self, /, future)\n--\n\nEnds the span when the future is done. Returns the future."},
    {"set", as_method(set), METH_VARARGS | METH_KEYWORDS,
     "set($self, /, **args)\n--\n\nAdds or replaces arguments, and returns the span."},
    {"_copy", copy, METH_NOARGS, nullptr},
    {"_await_future", await_future, METH_NOARGS, nullptr},
    {"_end_awaited", end_awaited, METH_O, nullptr},
    {"__reduce__", reduce, METH_NOARGS, nullptr},
    {},
};

bool add_block_method(const char* name, vectorcallfunc call) {
  PyObject* method = new_block_method(call, nullptr);
  const bool added = method && PyDict_SetItemString(span_type.tp_dict, name, method) == 0;
  Py_XDECREF(method);
  return added;
}

}  // namespace

bool add_span(PyObject* module) {
  block_method_type.tp_vectorcall_offset = offsetof(BlockMethod, call);
  block_method_type.tp_call = PyVectorcall_Call;
  block_method_type.tp_descr_get = bind_block_method;
  block_method_type.tp_dealloc = dealloc_block_method;

  span_type.tp_doc =
      "span(name, /, **args)\n--\n\n"
      "A named interval: a `with` block, a decorator, or start() and end() on any threads.";
  span_type.tp_vectorcall = construct;
  span_type.tp_new = [](PyTypeObject* type, PyObject* args, PyObject* keywords) {
    return PyVectorcall_Call(reinterpret_cast<PyObject*>(type), args, keywords);
  };
  span_type.tp_dealloc = dealloc_span;
  span_type.tp_traverse = traverse;
  span_type.tp_clear = clear;
  span_type.tp_call = decorate;
  span_type.tp_repr = repr;
  span_type.tp_methods = span_methods;
  span_type.tp_dict = PyDict_New();
  return span_type.tp_dict != nullptr && PyType_Ready(&block_method_type) == 0 &&
         add_block_method("__enter__", call_block_method<enter>) &&
         add_block_method("__exit__", call_block_method<exit>) && PyType_Ready(&span_type) == 0 &&
         PyModule_AddType(module, &span_type) == 0;
}

}  // namespace marey
