"""Which processes listen, and how their sockets come and go."""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest
from support import run_python
from support.listening import (
    DRIVEN,
    IDLE,
    LISTEN,
    Line,
    attach,
    invoke,
    program,
    running,
    sockets,
    statuses,
)
from support.processes import finish, hear, say, started_under_marey, wait_until

from marey.cli.commands import ps
from marey.storage import runtime_folder

pytestmark = pytest.mark.quick


def listed():
    return {row.pop("pid"): row for row in json.loads(invoke("ps", "--json").stdout)}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(ps, "_PATIENCE_SECONDS", 120)


@pytest.mark.parametrize(
    ("source", "env"), [(IDLE, LISTEN), (f"marey.listen(); marey.listen(); {IDLE}", {})]
)
def test_a_socket_is_in_a_private_folder_until_the_exit(source, env):
    with running(source, env=env) as job:
        assert list(statuses()) == [job.pid]
        assert stat.S_IMODE(sockets()[job.pid].parent.stat().st_mode) == 0o700
        assert finish(job) == ""
    assert sockets() == {}


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        ({}, ""),
        ({"MAREY_LISTEN": "0"}, ""),
        ({**LISTEN, "MAREY_DISABLE": "all"}, ""),
        ({"MAREY_LISTEN": "maybe"}, "Choose from: 1, dynolog, 0."),
        ({**LISTEN, "MAREY_RUNTIME_DIR": "/dev/null"}, "Set MAREY_RUNTIME_DIR"),
    ],
)
def test_otherwise_it_runs_with_no_socket_and_no_thread(env, warning):
    with running(IDLE, env=env) as job:
        assert (sockets(), len(os.listdir(f"/proc/{job.pid}/task"))) == ({}, 1)
        errors = finish(job)
    assert warning in errors if warning else errors == ""


def test_marey_run_listens_in_the_program_only():
    with started_under_marey(program("print(os.getpid()); sys.stdin.readline()")) as command:
        pid = int(hear(command))
        assert {pid: row["state"] for pid, row in listed().items()} == {pid: "recording"}


def test_ps_gives_pid_rank_step_state_and_command():
    assert "MAREY_LISTEN=1" in invoke("ps").stderr
    with running(DRIVEN, "two words", "\x1b[2J", env={**LISTEN, "RANK": "3"}) as job:
        say(job, 7)
        hear(job)
        command = [sys.executable, "-u", "program.py", "two words", "\x1b[2J"]
        assert listed() == {job.pid: {"rank": 3, "step": 7, "state": "idle", "command": command}}
        header, row = invoke("ps").stdout.splitlines()
        assert header.split() == ["PID", "RANK", "STEP", "STATE", "COMMAND"]
        assert row.split()[:4] == [str(job.pid), "3", "7", "idle"]
        assert row.endswith(r"-u program.py 'two words' '\x1b[2J'")
        with Line(job.pid) as line:
            line.capture(steps=1, round_up=100)
            assert listed()[job.pid]["state"] == "waiting"


def test_ps_tells_stopped_from_stuck(monkeypatch):
    monkeypatch.setattr(ps, "_PATIENCE_SECONDS", 0.05)
    source = "import ctypes; libc = ctypes.PyDLL(None); libc.write(1, b'ready\\n', 6); libc.pause()"
    with running(f"sys.setswitchinterval(600); {source}") as job:
        wait_until(lambda: listed()[job.pid]["state"] == "no answer")
        job.send_signal(signal.SIGSTOP)
        wait_until(lambda: listed()[job.pid]["state"] == "stopped")
        assert listed()[job.pid]["command"][-1] == "program.py"


@pytest.mark.parametrize(
    ("method", "env"), [("fork", LISTEN), ("spawn", {}), ("forkserver", LISTEN)], ids=str
)
def test_children_and_grandchildren_listen_but_not_multiprocessings_helpers(method, env):
    source = """
        import multiprocessing

        def child(pipe):
            if (grandchild := os.fork()) == 0:
                threads = os.listdir("/proc/self/task")
                from marey.capture import control_thread
                pipe.send((os.getpid(), os.getppid(), len(threads), len(control_thread._tasks)))
                pipe.recv()
                os._exit(0)
            os.waitpid(grandchild, 0)

        if __name__ == "__main__":
            if "MAREY_LISTEN" not in os.environ:
                marey.listen()
            context = multiprocessing.get_context(sys.argv[1])
            ours, theirs = context.Pipe()
            (process := context.Process(target=child, args=[theirs])).start()
            print("ready")
            print(*ours.recv())
            sys.stdin.readline()
            ours.send(None)
            process.join()
    """
    with running(
        source, method, env={**env, "PYTHONWARNINGS": "always::DeprecationWarning"}
    ) as job:
        *pids, threads, parts = map(int, hear(job).split())
        assert (set(statuses()), threads, parts) == ({job.pid, *pids}, 2, 2)
        assert finish(job) == ""
    assert sockets() == {}


def test_forks_raise_no_warning_and_leave_the_parent_listening():
    source = """
        marey.step()
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
        print("ready")
        sys.stdin.readline()
    """
    with running(source, env={**LISTEN, "PYTHONWARNINGS": "always"}) as job:
        assert list(sockets()) == list(statuses()) == [job.pid]
        assert finish(job) == ""


def test_a_fork_in_the_middle_of_a_turn_gives_the_child_the_usual_switch_interval():
    source = """
        import os, sys, marey
        from marey.capture import control_thread
        from marey.patching.threads import short_switch_interval

        sys.setswitchinterval(0.003)
        usual = sys.getswitchinterval()
        with short_switch_interval():
            assert sys.getswitchinterval() < usual
            if os.fork() == 0:
                os._exit(sys.getswitchinterval() != usual)
        assert (os.wait()[1], sys.getswitchinterval()) == (0, usual)
        with short_switch_interval():
            sys.setswitchinterval(0.5)
        assert sys.getswitchinterval() == 0.5
    """
    run_python(source)


@pytest.mark.parametrize("still_listens", ["1", "0"])
def test_after_an_exec_the_new_program_decides(still_listens):
    source = f"""
        os.environ["MAREY_LISTEN"] = sys.argv[1]
        os.execv(sys.executable, [sys.executable, "-uc", "import sys; " {IDLE!r}])
    """
    with running(source, still_listens) as job:
        if still_listens == "1":
            assert listed()[job.pid]["command"][1] == "-uc"
        elif not hasattr(sys, "remote_exec"):
            assert listed() == {}
            assert f"process {job.pid} is not listening" in attach(job.pid, "--steps", 1, status=1)


@pytest.mark.parametrize("cleaner", ["ps", "listener"])
def test_a_killed_processs_socket_is_cleared_by_the_next_to_come(cleaner):
    with running(IDLE) as job:
        job.kill()
    stale = sockets()[job.pid]
    # An earlier process that had a pid which is now in use.
    reused = stale.with_name(f"{os.getpid()}-1.sock")
    os.link(stale, reused)
    assert listed() == {} if cleaner == "ps" else run_python("", env=LISTEN)
    assert sockets() == {}


def test_a_long_runtime_folder_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("MAREY_RUNTIME_DIR", os.path.abspath("long" * 50))
    with running(IDLE) as job:
        assert list(statuses()) == [job.pid]


def test_a_folder_that_others_can_write_to_is_not_used():
    Path(runtime_folder.own_folder()).chmod(0o777)
    with running(IDLE) as job:
        assert sockets() == {}
        assert "cannot listen" in finish(job)


def test_a_socket_that_a_cleaner_took_comes_back():
    source = f"""
        from marey.control import server
        server._CHECK_NS = 10**7
        marey.listen()
        {IDLE}
    """
    with running(source, env={}) as job:
        (path := sockets()[job.pid]).parent.rename(path.parent.with_name("taken"))
        wait_until(lambda: list(statuses()) == [job.pid])


def test_a_program_may_close_all_descriptors_and_reuse_their_numbers():
    source = """
        print("ready")
        sys.stdin.readline()
        os.closerange(3, 1000)
        files = [open(f"{number}.txt", "w+b", buffering=0) for number in range(20)]
        print("closed")
        sys.stdin.readline()
        for file in files:
            file.write(b"mine")
    """
    with running(source) as job:
        with Line(job.pid) as line:  # Once it has answered, its turn is all but over.
            line.send(command="status")
            line.wait_for("step")
        wait_until(lambda: is_asleep(job.pid, descriptors=6))
        say(job)
        hear(job)
        wait_until(lambda: job.pid in statuses())
        attach(job.pid, "--duration", "1ms")
        assert finish(job) == ""
    assert {path.read_bytes() for path in Path().glob("*.txt")} == {b"mine"}


def control_thread_status(pid):
    tasks = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    [status] = [text for text in tasks if text.startswith("Name:\tmarey-control\n")]
    return dict(line.split(":\t", 1) for line in status.splitlines() if ":\t" in line)


def is_asleep(pid, descriptors):
    is_sleeping = control_thread_status(pid)["State"].startswith("S")
    return is_sleeping and len(os.listdir(f"/proc/{pid}/fd")) <= descriptors


def test_it_leaves_no_trace_in_the_interpreter():
    source = f"""
        usual = sys.getswitchinterval()
        {IDLE}
        from marey.capture import control_thread
        control_thread.close()
        print(threading.active_count(), sys.getswitchinterval(), "typer" in sys.modules)
    """
    with running(source) as job:
        attach(job.pid, "--duration", "1ms")
        say(job)
        assert hear(job) == "1 0.005 False"
