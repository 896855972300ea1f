"""`marey run` passes each signal on exactly once, and ends as its program did."""

import fcntl
import os
import signal
import termios

import pytest
from support import MAREY, health_counts, only, run, run_marey, write_script
from support.processes import (
    OUTPUT,
    finish,
    has_ended,
    hear,
    say,
    started_under_marey,
    wait_until,
)

import marey

LISTENER = """
    import os, signal
    wanted = signal.valid_signals() - {signal.SIGBUS}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    if "OWN_GROUP" in os.environ:
        os.setpgid(0, 0)
    print(os.getpid())
    while True:
        print(signal.sigwaitinfo(wanted).si_signo)
"""
SLEEPER = """
    import os, marey
    with marey.span("waiting"):
        print(os.getpid())
        input()
"""
COMMON = [
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
    signal.SIGRTMIN,
]


def assert_arrives_once(process, number):
    assert int(hear(process)) == number
    # The lowest pending signal is taken first, so a second copy would come before this one.
    process.send_signal(signal.SIGRTMAX)
    assert int(hear(process)) == signal.SIGRTMAX


@pytest.mark.parametrize(
    ("send", "env"),
    [(os.kill, {}), (os.killpg, {}), (os.killpg, {"OWN_GROUP": "1"})],
    ids=["to marey", "to the group", "to the group that the program left"],
)
def test_each_signal_arrives_once(send, env):
    with started_under_marey(LISTENER, env=env) as process:
        hear(process)
        for number in COMMON * 2:
            send(process.pid, number)
            assert_arrives_once(process, number)


def test_a_signal_to_the_group_does_not_swallow_a_later_one_to_marey():
    with started_under_marey(LISTENER) as process:
        hear(process)
        for send in (os.killpg, os.kill, os.killpg, os.kill):
            send(process.pid, signal.SIGTERM)
            assert_arrives_once(process, signal.SIGTERM)


def test_ctrl_c_on_a_terminal_arrives_once():
    keyboard, terminal = os.openpty()

    def adopt_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    with (
        open(keyboard, "wb", buffering=0) as keys,
        open(terminal) as stdin,
        started_under_marey(LISTENER, stdin=stdin, preexec_fn=adopt_terminal) as process,
    ):
        hear(process)
        for _ in range(3):
            keys.write(b"\x03")
            assert_arrives_once(process, signal.SIGINT)


def test_an_interrupted_program_is_summarised_and_marey_ends_by_the_interrupt():
    def as_in_the_foreground():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with started_under_marey(SLEEPER, preexec_fn=as_in_the_foreground) as process:
        hear(process)
        os.killpg(process.pid, signal.SIGINT)
        errors = finish(process, -signal.SIGINT)

    assert errors.count("KeyboardInterrupt") == 1
    assert "waiting" in errors.partition("KeyboardInterrupt")[2]
    assert only(marey.load(OUTPUT), "waiting")["finished"]


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS], ids=lambda n: n.name
)
def test_marey_dies_by_the_signal_that_killed_the_program(number):
    script = write_script(f"""
        import os, resource, marey
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with marey.span("doomed"):
            os.kill(os.getpid(), {number:d})
    """)

    result = run_marey("run", "-o", OUTPUT, script, status=-number)

    assert f"signal {number:d}" in result.stderr
    trace = marey.load(OUTPUT)
    assert not only(trace, "doomed")["finished"]
    assert health_counts(trace)["process_killed"] == 1


def test_killing_marey_kills_the_program():
    with started_under_marey(SLEEPER) as process:
        program = int(hear(process))
        process.kill()
        wait_until(lambda: has_ended(program))

    assert not only(marey.load(OUTPUT), "waiting")["finished"]


def test_a_stopped_and_continued_job_runs_on():
    with started_under_marey(SLEEPER) as process:
        hear(process)
        os.killpg(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        os.killpg(process.pid, signal.SIGCONT)
        say(process)
        finish(process)

    assert only(marey.load(OUTPUT), "waiting")["finished"]


@pytest.mark.parametrize("ignored", ["", "HUP INT QUIT"])
def test_a_command_inherits_the_same_ignored_and_blocked_signals(ignored):
    shell = ["sh", "-c", (f"trap '' {ignored}; " if ignored else "") + 'exec "$@"', "sh"]
    show = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]

    assert run(*shell, MAREY, "run", "--", *show).stdout == run(*shell, *show).stdout
