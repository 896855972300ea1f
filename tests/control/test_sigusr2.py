"""SIGUSR2 asks for the trace that /tmp/libkineto.conf describes, if the base config allows it."""

import contextlib
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, write_script
from support.dynolog import read_trace
from support.processes import finish, hear, in_namespace, say, started

LISTENING = """
    import ctypes, faulthandler, os, signal, sys, threading, time, marey

    def work():
        while True:
            with marey.span("work"):
                marey.mark("mark")
                time.sleep(0.001)

    exec(sys.argv[1])
    marey.listen()
    threading.Thread(target=work, daemon=True).start()
    print()
    for line in sys.stdin:
        exec(line)
"""
ENABLED = "ENABLE_SIGUSR2=yes\nACTIVITIES_DURATION_MSECS=1\n"


@pytest.fixture
def private(tmp_path_factory):
    """What the program sees as /tmp."""
    return tmp_path_factory.mktemp("private")


@contextlib.contextmanager
def listening(private, base=ENABLED, before=""):
    Path("base.conf").write_text(base)
    needed = {Path.cwd(), Path(os.environ["MAREY_RUNTIME_DIR"]), REPOSITORY}
    needed |= {Path(sys.prefix), Path(sys.base_prefix)}
    commands = []
    for folder in sorted(each for each in needed if each.is_relative_to("/tmp")):
        (inside := private / folder.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
        commands.append(shlex.join(["mount", "--rbind", str(folder), str(inside)]))
    commands.append(shlex.join(["mount", "--rbind", str(private), "/tmp"]))
    command = [*in_namespace("mount", "; ".join(commands)), sys.executable, "-u"]
    env = {"KINETO_CONFIG": os.path.abspath("base.conf")}
    with started(*command, write_script(LISTENING), before, env=env) as program:
        hear(program)
        yield program


def ask(program):
    """The first thing that it says in answer."""
    program.send_signal(signal.SIGUSR2)
    return program.stderr.readline()


def test_each_signal_reads_the_request_anew_over_the_base_config(private):
    with listening(private, ENABLED + "REQUEST_TRACE_ID=base") as program:
        assert ask(program) == f"marey: wrote /tmp/libkineto_activities_{program.pid}.json\n"
        request = "activities_log_file = /tmp/a=b.json\r\nactivities_duration_msecs=500\r\n"
        request += "ACTIVITY_TYPES=user_annotation\r\nSAMPLE_PERIOD_MSECS=5\r\n"
        (private / "libkineto.conf").write_text(request, encoding="utf-8-sig")
        assert "ignores SAMPLE_PERIOD_MSECS" in ask(program)
        trace = read_trace(private / f"a=b_{program.pid}.json")
        finish(program)

    names = {event["name"] for event in trace["traceEvents"]}
    assert "work" in names and "mark" not in names
    assert trace["trace_id"] == "base"


def test_a_bad_busy_or_foreign_request_is_refused(private):
    request = private / "libkineto.conf"
    with listening(private) as program:
        request.write_text("ACTIVITIES_DURATION_MSECS=5\nPROFILE_WITH_STACK=maybe")
        assert "/tmp/libkineto.conf, line 2: PROFILE_WITH_STACK cannot be" in ask(program)
        if os.geteuid() == 0:
            with contextlib.suppress(OSError):  # This root may have no other users.
                os.chown(request, 12345, -1)
                assert "is not a file of this user's or root's" in ask(program)
        for plant in (os.mkfifo, lambda path: path.symlink_to(Path("base.conf").absolute())):
            request.unlink()
            plant(request)
            assert "is not a file of this user's or root's" in ask(program)
        request.unlink()
        request.write_text("ACTIVITIES_WARMUP_PERIOD_SECS=600\nEVENTS=none")
        assert "ignores EVENTS" in ask(program)
        assert "ignores EVENTS" in ask(program)
        assert "busy with another request" in program.stderr.readline()
        assert "the program ended first" in finish(program)

    assert not list(private.glob("*.json"))


@pytest.mark.parametrize(
    "handler",
    [
        "signal.signal(signal.SIGUSR2, lambda *_: os.write(1, b'from Python\\n'))",
        "faulthandler.register(signal.SIGUSR2, file=sys.stdout, all_threads=False)",
    ],
    ids=["Python", "C"],
)
def test_an_earlier_handler_still_runs(handler, private):
    with listening(private, before=handler) as program:
        assert "wrote" in ask(program)
        assert hear(program).startswith(("from Python", "Stack"))
        finish(program)


def test_a_later_handler_that_chains_to_ours_survives_a_fork(private):
    with listening(private) as program:
        say(program, "faulthandler.register(signal.SIGUSR2, os.open('log', 0o101), chain=True)")
        say(program, "os.fork() or (print(os.getpid()), time.sleep(600))")
        child = int(hear(program))
        os.kill(child, signal.SIGUSR2)
        read_trace(private / f"libkineto_activities_{child}.json")

    assert Path("log").read_text().count("Current thread") == 1


@pytest.mark.parametrize(
    ("base", "complaint"),
    [("", ""), ("ENABLE_SIGUSR2=no", ""), ("ENABLE_SIGUSR2=yes\noops", "base.conf, line 2")],
)
def test_the_signal_is_left_alone_unless_a_sound_base_config_enables_it(base, complaint, private):
    with listening(private, base) as program:
        program.send_signal(signal.SIGUSR2)
        program.wait()
        assert complaint in finish(program, -signal.SIGUSR2)
