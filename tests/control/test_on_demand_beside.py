"""A request beside the program's own captures, and on the simulated GPU."""

import sys
import time

import pytest
from support import cuda as simulated
from support import health_counts, rows
from support.listening import (
    LISTEN,
    PRELUDE,
    Line,
    attach,
    program,
    running,
    statuses,
)
from support.processes import (
    OUTPUT,
    finish,
    hear,
    numbers_in,
    say,
    started_python,
    started_under_marey,
)

import marey

PROFILING = """
    with (
        marey.profile("own.marey", on_trace_ready=lambda _: print("handed over")) as own,
        marey.profile("thread.marey", scope="thread") as thread,
    ):
        take_step(-1)
        step_until_told()
        print(own.active, thread.active, marey.captures.get("process") is own)
"""


def test_both_captures_get_every_event():
    with running(PROFILING) as job:
        attach(job.pid, "--steps", 3)
        assert finish(job) == ""
    own, asked = marey.load("own.marey"), numbers_in(marey.load(OUTPUT), "work")
    numbers = numbers_in(own, "work")
    assert numbers == list(range(-1, len(numbers) - 1)) and health_counts(own) == {}
    assert len(asked) == 3 and set(asked) < set(numbers)


def test_preempt_stops_the_process_wide_capture_and_keeps_its_data():
    with running(PROFILING) as job:
        attach(job.pid, "--steps", 3, "--preempt")
        say(job)
        assert [hear(job), hear(job)] == ["handed over", "False True False"]
        assert finish(job) == ""
    own, asked = marey.load("own.marey"), numbers_in(marey.load(OUTPUT), "work")
    assert numbers_in(own, "work")[0] == -1 and numbers_in(own, "work")[-1] < asked[0]
    assert health_counts(own) == {"stopped_by_someone_else": 1}
    assert set(asked) < set(numbers_in(marey.load("thread.marey"), "work"))


def test_preempt_passes_over_marey_run():
    with started_under_marey(program("step_until_told()")) as command:
        hear(command)
        attach(command.pid, "--steps", 2, "--preempt", output="asked.marey")
        assert [status["state"] for status in statuses().values()] == ["recording"]


def test_the_program_cannot_pop_a_request_or_shift_it_with_a_schedule():
    source = """
        print("ready")
        sys.stdin.readline()
        assert marey.captures.pop() is None
        with marey.profile("own.marey", schedule=marey.schedule(wait=2, warmup=1, active=1)):
            for number in range(8):
                take_step(number)
    """
    with running(source) as job, Line(job.pid) as line:
        line.capture(steps=5)
        assert finish(job) == ""
    assert numbers_in(marey.load(OUTPUT), "work") == [1, 2, 3, 4, 5]
    assert numbers_in(marey.load("own.marey"), "work") == [3, 7]


def test_a_process_with_no_free_slot_suggests_preempt():
    source = """
        from marey import _native
        for number in range(_native.MAX_CAPTURES):
            marey.profile(f"{number}.marey", python="off", max_size="64KB").start()
        step_until_told()
    """
    with running(source) as job:
        assert "Or use --preempt" in attach(job.pid, status=1)
        attach(job.pid, "--steps", 1, "--preempt")


def test_the_job_steps_on_while_the_gpu_is_drained():
    source = """
        print("ready")
        sys.stdin.readline()
        gpu.launch("before")
        gpu.synchronize()
        marey.step()
        with gpu.held(gpu.DEFAULT_STREAM):
            gpu.launch("inside")
            marey.step()  # It would wait here for ten minutes, if the drain were this thread's.
            gpu.launch("after")
            marey.step()
            print("went on")
            sys.stdin.readline()
        sys.stdin.readline()
    """
    env = simulated.environment(MAREY_GPU_WAIT="600s", **LISTEN)
    with started_python(PRELUDE + simulated.program(source), env=env) as job:
        hear(job)
        with Line(job.pid) as line:
            line.capture(steps=1)
            say(job)
            assert hear(job) == "went on"
            line.wait_for("state", "finishing")
            say(job)
            assert line.wait_for("outcome")["outcome"]["problem"] == ""
        assert finish(job) == ""
    trace = marey.load(OUTPUT)
    assert (simulated.work_names(trace), health_counts(trace)) == (["inside"], {})
    assert [row["step"] for row in rows(trace, category="kernel")] == [1]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring hooks no thread states")
def test_the_call_hook_survives_the_thread_state_of_each_turn():
    """On Python 3.11 it hooks new states, which are listed before they are filled in."""
    source = """
        sys.setswitchinterval(1e-4)
        with marey.profile("own.marey", python="calls", ring="1MB"):
            print("ready")
            while not is_told(0):
                for _ in range(100_000):
                    len(())
    """
    with running(source) as job, Line(job.pid) as line:
        for _ in range(300):
            line.send(command="status")
            line.wait_for("step")
            time.sleep(0.001)  # So that its turn ends, and the next needs a new state.
        finish(job)
