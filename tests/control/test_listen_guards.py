"""Whom a control socket answers, and what it does with messages that are no commands."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import pytest
from support import rows, run_python
from support.listening import (
    IDLE,
    Line,
    attach,
    request_fields,
    running,
    sockets,
    statuses,
)
from support.processes import OUTPUT, finish, hear, process_files, say

import marey

NOBODY = 65534

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture
def open_folder(monkeypatch):
    """The current and the runtime folder, where another user can get at them."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        monkeypatch.setenv("MAREY_RUNTIME_DIR", folder)
        with contextlib.chdir(folder):
            yield


@as_root
def test_another_user_is_cut_off_even_if_the_files_let_them_in(open_folder):
    source = f"""
        import contextlib, os, socket, sys
        os.setuid({NOBODY})
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(sys.argv[1])
            with contextlib.suppress(ConnectionError):
                line.sendall(b'{{"command": "status"}}\\n')
                assert line.recv(1000) == b""
    """
    with running(IDLE) as job:
        (path := sockets()[job.pid]).chmod(0o777)
        path.parent.chmod(0o755)
        run_python(source, path)
        assert job.pid in statuses()


@as_root
def test_root_records_another_users_process(open_folder):
    source = f"""
        marey.profile("first.marey").start().stop()  # The other user may be unable to import.
        listen = marey.listen
        os.setuid({NOBODY})
        listen()
        step_until_told()
    """
    with running(source, env={}) as job:
        assert sockets()[job.pid].parent.name == f"marey-{NOBODY}"
        attach(job.pid, "--steps", 2)
    assert len(rows(marey.load(OUTPUT), "work")) == 2
    assert [path.stat().st_uid for path in process_files()] == [NOBODY]


def test_another_users_pid_is_named_as_such(monkeypatch):
    with running(IDLE) as job:
        owner = os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: owner + 1)
        said = attach(job.pid, status=1)
    assert f"is another user's (uid {owner}). Run this as that user, or as root." in said


GARBAGE = [
    b"\xff\xfe\x00garbage\n",
    b"\n",
    b"[1]\n",
    b"{}\n",
    b'{"command": "exec", "code": "open(\'ran\', \'w\')"}\n',
    b'{"command": ["status"]}\n',
    b'{"command": "capture"}\n',
    b'{"a": ' + b"9" * 9000 + b"}\n",
    b"[" * 8000 + b"\n",
    b"[" * 65000 + b"\n",
    b'{"command": "status", "padding": "' + b"x" * 70_000 + b'"}\n',
    b"x" * 3_000_000,
]


def test_garbage_and_oversized_messages_are_dropped_unnoticed():
    with running(f"sys.setrecursionlimit(10**6); {IDLE}") as job:
        request = json.dumps({"command": "capture", "request": request_fields(duration_ns=1)})
        for garbage in GARBAGE:
            with Line(job.pid) as line:
                with contextlib.suppress(ConnectionError):
                    line.socket.sendall(garbage + request.encode() + b"\n")
                assert all("refused" in message for message in line.messages()), garbage[:50]
        assert statuses()[job.pid]["state"] == "idle"
        assert finish(job) == ""
    assert (process_files(), Path("ran").exists()) == ([], False)


def test_a_bad_request_gets_its_reason():
    fields = request_fields(duration_ns=1)
    changes = {
        "steps is not valid": {"steps": "many"},
        "python cannot be": {"options": fields["options"] | {"python": "all"}},
        "cannot write to /nowhere": {"folder": "/nowhere"},
        "null": {"folder": "/a\0b"},
        "has passed": {"start_at_ns": 1},
    }
    with running(IDLE) as job, Line(job.pid) as line:
        for reason, change in changes.items():
            line.send(command="capture", request=fields | change)
            assert reason in line.wait_for("refused")["refused"]
        line.send(command="capture", request=fields)
        assert line.wait_for("outcome")["outcome"]["has_events"]
        assert finish(job) == ""


def test_a_stalled_message_holds_up_nobody_and_is_dropped():
    source = f"""
        from marey.control import server
        marey.listen()
        {IDLE}
        server._SILENCE_NS = 10**7
        {IDLE}
    """
    with running(source, env={}) as job:
        with Line(job.pid) as line:
            line.socket.sendall(b'{"command": "sta')
            assert job.pid in statuses()
        say(job)
        hear(job)
        with Line(job.pid) as line:
            with contextlib.suppress(ConnectionError):
                line.socket.sendall(b'{"command": "sta')
            assert list(line.messages()) == []


def test_a_crowd_of_idle_connections_costs_few_descriptors_and_no_capture():
    with running(IDLE) as job, Line(job.pid) as asker, contextlib.ExitStack() as crowd:
        asker.capture(duration_ns=10**12)
        for _ in range(150):
            crowd.enter_context(Line(job.pid))
        assert statuses()[job.pid]["state"] == "collecting"
        assert len(os.listdir(f"/proc/{job.pid}/fd")) < 50


def test_a_peer_that_never_reads_is_cut_off():
    with running(IDLE) as job, Line(job.pid) as line:
        with pytest.raises(ConnectionError):
            while True:
                line.send(command="status")
        assert job.pid in statuses()
        assert finish(job) == ""


def test_it_answers_again_once_there_are_descriptors_to_spare():
    source = """
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        print("ready")
        sys.stdin.readline()
        for descriptor in taken:
            os.close(descriptor)
        sys.stdin.readline()
    """
    with running(source) as job, Line(job.pid) as line:
        line.send(command="status")
        say(job)
        line.wait_for("state", "idle")
        assert finish(job) == ""
