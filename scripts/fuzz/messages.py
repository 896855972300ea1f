"""Fuzzes what a control socket reads, and dynolog's datagrams.

The server, its socket and the state machine are real. The recorder is not, so that no folder that
an input names is ever written to.
"""

import contextlib
import functools
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from marey.base.options import Options
from marey.control.kineto.dynolog import DynologClient
from marey.control.on_demand import AcceptedRequest
from marey.control.request import Request
from marey.control.request_machine import RefusedError, RequestMachine
from marey.control.server import ControlServer

SOURCES = [f"src/marey/control/{name}.py" for name in ("server", "request")]


class _NoRecorder:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


class _Requests:
    accepted: AcceptedRequest | None = None

    def submit(
        self, request: Request, on_change: Callable[[AcceptedRequest], None], **_: bool
    ) -> AcceptedRequest:
        if self.accepted is not None:
            raise RefusedError("it is busy.")
        machine = RequestMachine(request, _NoRecorder(), time, lambda: 1)
        machine.begin()
        self.accepted = AcceptedRequest(machine, "", on_change)
        return self.accepted


@functools.cache
def _ends() -> tuple[ControlServer, _Requests, str, DynologClient]:
    requests = _Requests()
    server = ControlServer(os.getcwd(), requests)
    [path] = Path().glob("*.sock")
    # It never gets a turn, so it opens no socket.
    return server, requests, path.name, DynologClient(print, bool, 1, is_forked=False)


def parse(data: bytes) -> None:
    server, requests, address, dynolog = _ends()
    requests.accepted = None
    dynolog._is_answer(data, dynolog._daemon)
    answers = b""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        client.setblocking(False)
        for piece in (data[: len(data) // 2], data[len(data) // 2 :]):
            with contextlib.suppress(ConnectionError):
                client.send(piece)
            server.take_turn()
            with contextlib.suppress(ConnectionError, BlockingIOError):
                answers += client.recv(1 << 20)
            if requests.accepted is not None:
                requests.accepted.machine.on_step(2)
                requests.accepted.machine.tick()
    server.take_turn()
    assert len(server.descriptors()) == 1, "a connection is left open"
    for line in answers.split(b"\n")[:-1]:
        assert isinstance(json.loads(line), dict)


def seeds() -> Iterator[bytes]:
    options = Options("process", "sample", ("gc",), 10**6, is_ring=False)
    by_time = Request("/out", options, duration_ns=5, start_at_ns=2**61).encode()
    by_steps = Request("/out", options, steps=2, is_held=True).encode()
    for messages in (
        [{"command": "status"}],
        [{"command": "capture", "request": by_time}, {"command": "stop"}],
        [{"command": "capture", "request": by_steps}, {"command": "release", "step": 2}],
    ):
        yield "".join(json.dumps(each) + "\n" for each in messages).encode()
    yield struct.pack("=Q32s", 3, b"req") + b"A=1"
