"""Jobs that listen, and three ways to reach them: the command, its code, and the bare socket."""

import contextlib
import json
import os
import signal
import socket
import textwrap
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

from marey import cli
from marey.base.options import Options
from marey.control.request import Request
from marey.operate import client
from marey.storage import folder, runtime_folder
from support.processes import MAREY, OUTPUT, hear, started, started_python, wait_until

LISTEN = {"MAREY_LISTEN": "1"}

PRELUDE = """
import itertools, os, select, sys, threading, time
import marey

def is_told(seconds=0.002):
    return bool(select.select([0], [], [], seconds)[0])

def take_step(number):
    with marey.span("work", number=number):
        pass
    marey.step()

def step_until_told():
    print("ready")
    for number in itertools.count():
        take_step(number)
        if is_told():
            return
"""

STEPPING = "step_until_told()"
IDLE = "print('ready'); sys.stdin.readline()"
# Each line of input is a number of steps to take, and is answered with the step reached.
DRIVEN = """
    print("ready")
    numbers = itertools.count()
    for line in sys.stdin:
        for number in itertools.islice(numbers, int(line)):
            take_step(number)
        print(number + 1)
"""


def program(source):
    return PRELUDE + textwrap.dedent(source)


@contextlib.contextmanager
def running(source=STEPPING, *arguments, env=LISTEN, **keywords):
    """A job that has said "ready"."""
    with started_python(program(source), *arguments, env=env, **keywords) as job:
        assert hear(job) == "ready"
        yield job


def invoke(*arguments, status=0):
    """The command, in this process, which saves its start-up. A `status` of None accepts any."""
    with mock.patch.object(signal, "signal"):
        result = CliRunner().invoke(cli._app, list(map(str, arguments)), catch_exceptions=False)
    assert status in (None, result.exit_code), f"status {result.exit_code}\n{result.stderr}"
    return result


def attach(*arguments, status=0, output=OUTPUT):
    """Returns what it said."""
    return invoke("attach", *arguments, "-o", output, status=status).stderr


def attaching(*arguments, output=OUTPUT):
    return started(MAREY, "attach", *arguments, "-o", output)


def read_until(command, text):
    """Returns the first line of its standard error that holds the text."""
    said = []
    for line in command.stderr:
        if text in line:
            return line
        said.append(line)
    raise AssertionError(f"it never said {text!r}:\n{''.join(said)}")


def statuses():
    """By pid, of those that answer."""
    targets = client.ask_status(client.find_listeners(), 120)
    for target in targets:
        target.hang_up()
    return {target.pid: target.status for target in targets if target.status}


def wait_until_reading(job):
    """Until its main thread is in a system call on descriptor 0."""
    wait_until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().split()[1:2] == ["0x0"])


def sockets():
    return {
        entry.pid: Path(entry.path) for entry in runtime_folder.entries(".sock", of_everyone=True)
    }


def request_fields(output=OUTPUT, **fields):
    """For a folder that it makes."""
    folder.claim(path := os.path.abspath(output), None, force=False, remedy="")
    return Request(path, Options("process", "off", None, 2**24, False), **fields).encode()


class Line:
    """A blocking connection to a job's control socket."""

    def __init__(self, pid):
        self.socket = socket.socket(socket.AF_UNIX)
        with runtime_folder.short_address(str(sockets()[pid])) as address:
            self.socket.connect(address)
        self.socket.settimeout(120)
        self._file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self.socket.close()

    def send(self, **message):
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def messages(self):
        """Until it is cut off."""
        with contextlib.suppress(ConnectionError):
            yield from map(json.loads, self._file)

    def wait_for(self, key, value=mock.ANY):
        """Returns the first message that has this."""
        for message in self.messages():
            if key in message and value == message[key]:
                return message
            assert not {"refused", "outcome"} & set(message), message
        raise AssertionError(f"it hung up before any {key}")

    def capture(self, output=OUTPUT, **fields):
        """Returns once the request has been taken."""
        self.send(command="capture", request=request_fields(output, **fields))
        return self.wait_for("path")
