"""The helper process. It runs as a script, and knows only the standard library until a call.

A call has a connection of its own, and the first one's is standard input. The program sends a
request and gets an answer. It then sends STAY, or hangs up. A hang-up at any time ends the helper.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from typing import Any, TypedDict

STAY = b"+"
TIDYING_SECONDS = 3  # For an interrupted call to delete its temporary files.

_IDLE_SECONDS = 30
_POLL_SECONDS = 0.1
_PASSWORD_SECONDS = 5


class CallerContext(TypedDict):
    """What a call would have found in the program's own process."""

    folder: str
    umask: int | None
    environment: dict[str, str]
    search_path: list[str]
    temporary_folder: str | None
    marey_file: str


def send(connection: socket.socket, message: object) -> None:
    # A program may have SIGPIPE at its default, which kills.
    connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file:
        return pickle.load(file)


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    """A socket's own TimeoutError could not be told from one that a signal handler raises."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def receives_password(connection: socket.socket, password: bytes) -> bool:
    try:
        is_ready = _is_readable(connection, _PASSWORD_SECONDS)
        return is_ready and connection.recv(len(password)) == password
    except ConnectionError:
        return False


def _enter(context: CallerContext, standard_library: list[str]) -> None:
    # Its own json.py, say, is for the program's imports, and would break those of Polars.
    sys.path[:] = [*standard_library, *context["search_path"]]
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update({name: value for name, value in context["environment"].items() if name})
    tempfile.tempdir = context["temporary_folder"]
    if context["umask"] is not None:
        os.umask(context["umask"])
    try:
        os.chdir(context["folder"])
    except OSError:
        os.chdir("/proc/self")  # Absolute paths still work, and nothing can be written here.
    if "marey" not in sys.modules:
        _import_marey(context["marey_file"])


def _import_marey(file: str) -> None:
    """The program's own copy, which `marey run` may have brought from outside its `sys.path`."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("marey", file)
    assert spec and spec.loader
    sys.modules["marey"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["marey"])


def _pickle_error(error: BaseException) -> tuple[str, bytes]:
    """The traceback, unless the message says it all, and the error as the program can load it."""
    import traceback

    package = type(error).__module__.partition(".")[0]
    is_expected = (package == "marey" or isinstance(error, OSError)) and error.__cause__ is None
    where = "" if is_expected else "\n" + "".join(traceback.format_exception(error)).rstrip()
    if package in ("marey", *sys.stdlib_module_names):
        with contextlib.suppress(Exception):
            pickle.loads(pickled := pickle.dumps(error))
            return where, pickled
    return where, pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))


def _answer(context: CallerContext, work: bytes, standard_library: list[str]) -> object:
    output, errors = io.StringIO(), io.StringIO()
    failure = None
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            _enter(context, standard_library)
            function, args, keywords = pickle.loads(work)
            result = pickle.dumps(function(*args, **keywords), pickle.HIGHEST_PROTOCOL)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Polars is no Exception.
            failure, result = _pickle_error(error)
    os.chdir("/")  # Or the program's folder could not be unmounted.
    return output.getvalue(), errors.getvalue(), failure, result


def _interrupt_on_hang_up(connection: socket.socket, is_done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        connection.recv(1, socket.MSG_PEEK)
    if not is_done.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(TIDYING_SECONDS)
        os._exit(1)


def _serve(connection: socket.socket, standard_library: list[str]) -> bool:
    """Whether the program wants the helper to stay."""
    with connection:
        context, work = receive(connection)
        is_done = threading.Event()
        watcher = threading.Thread(target=_interrupt_on_hang_up, args=[connection, is_done])
        watcher.start()
        answer = _answer(context, work, standard_library)
        is_done.set()
        send(connection, answer)
        watcher.join()
        return connection.recv(1) == STAY


def _next_call(listener: socket.socket, password: bytes, program: int) -> socket.socket | None:
    """None once the program has ended, or has made no call for a while."""
    from marey.base.processes import start_time

    deadline = time.monotonic() + _IDLE_SECONDS
    while time.monotonic() < deadline and start_time(program) is not None:
        if _is_readable(listener, _POLL_SECONDS):
            connection, _ = listener.accept()
            if receives_password(connection, password):
                return connection
            connection.close()
    return None


def _main(program: int, uses_site: bool) -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # Standard output is /dev/null.
    os.dup2(1, 2)
    # The program may ignore or block these, which its children inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(b"\0marey-helper-" + os.urandom(12).hex().encode())  # Abstract: it has no file.
    listener.listen()
    call_password, reply_password = os.urandom(16), os.urandom(16)
    send(connection, (os.getpid(), listener.getsockname(), call_password, reply_password))

    gc.set_threshold(50_000)  # Collecting would take a tenth of the time to import Polars.
    standard_library = list(sys.path)
    if uses_site:  # For the import hooks of editable installs.
        importlib.import_module("site").main()
    while _serve(connection, standard_library):
        if (following := _next_call(listener, call_password, program)) is None:
            return
        connection = following
        connection.sendall(reply_password)


if __name__ == "__main__":
    is_child = os.fork() == 0
    try:
        if is_child:
            _main(int(sys.argv[1]), sys.argv[2] == "site")
    finally:
        os._exit(0)  # Freeing a large table would only take time.
