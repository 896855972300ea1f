"""A stand-in for dynolog's daemon, and the config text that `dyno gputrace` sends through it."""

import contextlib
import json
import socket
import struct
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from support.processes import in_namespace, started, wait_until

HEADER = struct.Struct("<Q32s")
WANTS_ACTIVITIES = 2
TRACE_ID = "18446744073709551557"

# A socket stays in the network namespace where it was made, wherever it is then used from.
_BIND_AND_RUN = r"""
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as way_out:
    daemon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    stranger = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    daemon.bind(b"\0dynolog\0")
    stranger.bind(b"\0not/dynolog\0")
    socket.send_fds(way_out, [b"."], [daemon.fileno(), stranger.fileno()])
os.execv(sys.argv[2], sys.argv[2:])
"""


def gputrace(log_file, *, duration_ms=500, start_time=0, iterations=-1, round_up=1, **flags):
    def shown(flag):
        return str(flags.get(flag, False)).lower()

    lines = [f"ACTIVITIES_LOG_FILE={log_file}"]
    if iterations > 0:
        lines += ["PROFILE_START_ITERATION=0", f"PROFILE_START_ITERATION_ROUNDUP={round_up}"]
        lines += [f"ACTIVITIES_ITERATIONS={iterations}"]
    else:
        lines += [f"PROFILE_START_TIME={start_time}", f"ACTIVITIES_DURATION_MSECS={duration_ms}"]
    lines += [f"PROFILE_REPORT_INPUT_SHAPES={shown('shapes')}"]
    if flags.get("memory"):
        lines += ["PROFILE_PROFILE_MEMORY=true", "PROFILE_MEMORY=true"]
        lines += [f"PROFILE_MEMORY_DURATION_MSECS={duration_ms}"]
    lines += [
        f"PROFILE_WITH_{each.upper()}={shown(each)}" for each in ("stack", "flops", "modules")
    ]
    return "\n".join(lines)


def message(payload, kind=b"req"):
    return HEADER.pack(len(payload), kind) + payload


def read_trace(path):
    """Waits for the file, which appears only when it is whole."""
    wait_until(Path(path).exists)
    return json.loads(Path(path).read_text())


class Poll(NamedTuple):
    data: bytes
    client: bytes
    wanted: int
    job_id: int
    pids: tuple
    answer: bytes


class Daemon:
    def __init__(self, own, stranger):
        self.polls = []
        self.socket, self.stranger = own, stranger
        self._waiting = {}
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self.socket.shutdown(socket.SHUT_RD)
        self._thread.join()
        self.socket.close()
        self.stranger.close()

    def _serve(self):
        while (received := self.socket.recvfrom(1 << 16))[0]:
            with contextlib.suppress(OSError):  # The client may have ended.
                self._answer(*received)

    def _answer(self, data, sender):
        # The real one reads the name as a C string, and ends an abstract one in a zero again.
        is_abstract = isinstance(sender, bytes)
        client = b"\0%s\0" % sender[1:].partition(b"\0")[0] if is_abstract else sender.encode()
        size, kind = HEADER.unpack_from(data)
        wanted, count, job_id = struct.unpack_from("<iiq", data, HEADER.size)
        if kind.startswith(b"req") and count and size == len(data) - HEADER.size:
            pids = struct.unpack_from(f"<{count}i", data, HEADER.size + 16)
            config = self._waiting.pop(client, b"") if wanted & WANTS_ACTIVITIES else b""
            self.socket.sendto(message(config), client)
            self.polls.append(Poll(data, client, wanted, job_id, pids, config))

    def first_poll(self, is_wanted=lambda poll: True):
        return wait_until(lambda: next(filter(is_wanted, self.polls), None))

    def offer(self, config, client):
        self._waiting[client] = f"\n    {config}\n    REQUEST_TRACE_ID={TRACE_ID}\n".encode()

    def polls_since_request(self, client):
        own = [bool(poll.answer) for poll in self.polls if poll.client == client]
        return own[::-1].index(True) if any(own) else 0


def _bound(path):
    own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    own.bind(path)
    return own


@contextlib.contextmanager
def daemon_in(folder):
    sockets = (_bound(f"{folder}/{name}") for name in ("dynolog", "stranger"))
    with contextlib.closing(Daemon(*sockets)) as daemon:
        yield daemon


def socket_folder():
    """A test's own folder has too long a name for a socket's address."""
    return tempfile.TemporaryDirectory(dir="/tmp")


@contextlib.contextmanager
def served(mode, *command, env):
    """A daemon and a program that can reach no other. `mode` is "abstract" or "files"."""
    if mode == "files":
        with (
            socket_folder() as folder,
            daemon_in(folder) as daemon,
            started(*command, env={**env, "KINETO_IPC_SOCKET_DIR": folder}) as program,
        ):
            yield daemon, program
        return
    ours, theirs = socket.socketpair()
    binder = [*in_namespace("net", "true"), sys.executable, "-S", "-c", _BIND_AND_RUN]
    with (
        ours,
        started(*binder, theirs.fileno(), *command, env=env, pass_fds=[theirs.fileno()]) as program,
    ):
        theirs.close()
        sockets = (socket.socket(fileno=each) for each in socket.recv_fds(ours, 1, 2)[1])
        with contextlib.closing(Daemon(*sockets)) as daemon:
            yield daemon, program
