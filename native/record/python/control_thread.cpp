// The thread that answers requests. It sleeps in poll(), and takes the GIL only for Python's turn.
#include "record/python/module.h"
#include "record/python/own_threads.h"
#include "record/core/clock.h"
#include "record/core/file.h"
#include "record/core/threads.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace marey {
namespace {

// poll() does not notice that the program has closed our descriptors, so we look now and then.
constexpr int64_t kLongestPollMs = 5000;

PyObject* take_turn = nullptr;
std::vector<pollfd>& watched = *new std::vector<pollfd>;
std::atomic<int64_t> due_ns{0};
std::atomic<int> wake_socket{-1};
std::atomic<ino_t> wake_socket_inode{0};

std::atomic<bool> was_signalled{false};
struct sigaction earlier_action;

// The program may have closed the descriptor, and reused its number.
bool has_wake_socket() {
  struct stat found;
  return fstat(wake_socket, &found) == 0 && found.st_ino == wake_socket_inode;
}

// Safe in a signal handler.
void wake_thread() {
  due_ns = 0;
  if (has_wake_socket()) send(wake_socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// The turn gives the descriptors to watch, and the monotonic time of the next turn.
void run_turn() {
  due_ns = INT64_MAX;
  const PyGILState_STATE gil = PyGILState_Ensure();
  // Hides the turn from profile hooks, ours too. The thread state ends with the turn.
  PyThreadState_EnterTracing(PyThreadState_Get());
  PyObject *result = PyObject_CallNoArgs(take_turn), *descriptors;
  long long next_ns;
  watched.clear();
  if (result != nullptr && PyArg_ParseTuple(result, "O!L", &PyList_Type, &descriptors, &next_ns)) {
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(descriptors); ++index) {
      watched.push_back(
          {static_cast<int>(PyLong_AsLong(PyList_GET_ITEM(descriptors, index))), POLLIN});
    }
  } else {
    PyErr_WriteUnraisable(take_turn);
    next_ns = clock_ns(CLOCK_MONOTONIC) + 1'000'000'000;
  }
  Py_XDECREF(result);
  PyGILState_Release(gil);
  int64_t not_woken = INT64_MAX;
  due_ns.compare_exchange_strong(not_woken, next_ns);
}

void interrupt();
BackgroundThread::Clock::time_point wait_for_turn();

std::atomic<bool> is_interrupted{false};
OwnThread control([] {
  watched.clear();
  return new BackgroundThread("marey-control", wait_for_turn, interrupt);
});

void interrupt() {
  is_interrupted = true;
  wake_thread();
}

BackgroundThread::Clock::time_point wait_for_turn() {
  const bool cannot_be_woken = !watched.empty() && !has_wake_socket();
  const int64_t left_ns = std::clamp<int64_t>(due_ns - clock_ns(CLOCK_MONOTONIC), 0,
                                              cannot_be_woken ? 0 : kLongestPollMs * 1'000'000);
  const timespec left{left_ns / 1'000'000'000, left_ns % 1'000'000'000};
  const bool has_input = ppoll(watched.data(), watched.size(), &left, nullptr) > 0;
  if (is_interrupted.exchange(false)) return {};
  if (has_input || clock_ns(CLOCK_MONOTONIC) >= due_ns || cannot_be_woken) run_turn();
  return {};
}

PyObject* start_control(PyObject*, PyObject* turn) {
  if (take_turn == nullptr) take_turn = Py_NewRef(turn);
  due_ns = 0;
  // Free while the process has one thread. Later it would stall the first request for 5 to 20 ms.
  enable_process_barrier();
  return PyBool_FromLong(control.start());
}

PyObject* stop_control(PyObject*, PyObject*) {
  control.stop();
  Py_RETURN_NONE;
}

PyObject* set_wake_socket(PyObject*, PyObject* args) {
  int descriptor;
  unsigned long long inode;
  if (!PyArg_ParseTuple(args, "iK", &descriptor, &inode)) return nullptr;
  wake_socket = descriptor;
  wake_socket_inode = inode;
  Py_RETURN_NONE;
}

PyObject* move_descriptor(PyObject*, PyObject* number) {
  const int descriptor = PyObject_AsFileDescriptor(number);
  return descriptor < 0 ? nullptr : PyLong_FromLong(move_out_of_the_way(descriptor));
}

PyObject* wake_control(PyObject*, PyObject*) {
  wake_thread();
  Py_RETURN_NONE;
}

void on_signal(int number, siginfo_t* info, void* context) {
  const int error = errno;
  was_signalled = true;
  wake_thread();
  errno = error;
  if (earlier_action.sa_flags & SA_SIGINFO) {
    earlier_action.sa_sigaction(number, info, context);
  } else if (earlier_action.sa_handler != SIG_DFL && earlier_action.sa_handler != SIG_IGN) {
    earlier_action.sa_handler(number);
  }
}

// Unlike a Python handler, this works while the main thread is busy, and chains to a C one too.
PyObject* catch_sigusr2(PyObject*, PyObject*) {
  struct sigaction action{}, current{};
  sigaction(SIGUSR2, nullptr, &current);
  if (current.sa_sigaction == on_signal) Py_RETURN_NONE;
  earlier_action = current;
  action.sa_sigaction = on_signal;
  const bool has_handler = current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN;
  // A Python handler runs only if the call that the signal interrupts is not restarted.
  action.sa_flags =
      SA_SIGINFO | SA_ONSTACK | (has_handler ? current.sa_flags & SA_RESTART : SA_RESTART);
  sigaction(SIGUSR2, &action, nullptr);
  Py_RETURN_NONE;
}

PyObject* take_sigusr2(PyObject*, PyObject*) {
  return PyBool_FromLong(was_signalled.exchange(false));
}

PyMethodDef control_thread_functions[] = {
    {"start_control", start_control, METH_O, nullptr},
    {"stop_control", stop_control, METH_NOARGS, nullptr},
    {"set_wake_socket", set_wake_socket, METH_VARARGS, nullptr},
    {"move_out_of_the_way", move_descriptor, METH_O, nullptr},
    {"wake_control", wake_control, METH_NOARGS, nullptr},
    {"catch_sigusr2", catch_sigusr2, METH_NOARGS, nullptr},
    {"take_sigusr2", take_sigusr2, METH_NOARGS, nullptr},
    {}};

}  // namespace

bool add_control_thread(PyObject* module) {
  return PyModule_AddFunctions(module, control_thread_functions) == 0;
}

}  // namespace marey
