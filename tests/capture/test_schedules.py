import gc
import threading

import pytest
from support import health_counts, only, rows, run_python
from support.processes import record_itself
from support.spans import on_thread

import marey
from marey.capture.schedule import ProfilerAction

pytestmark = pytest.mark.quick

LETTERS = {"NONE": ".", "WARMUP": "w", "RECORD": "r", "RECORD_AND_SAVE": "S"}


def scheduled(schedule, on_trace_ready=None, path="out.marey", **options):
    options = {"python": "off", "sources": [], **options}
    return marey.profile(path, schedule=schedule, on_trace_ready=on_trace_ready, **options)


def loop(count):
    for number in range(count):
        with marey.span("work", number=number):
            pass
        marey.step()


def numbers(trace):
    return [row["args"]["number"] for row in rows(trace, "work")]


def step_ranges(trace):
    names = trace.events["name"]
    return [int(name.split("#")[1]) for name in names if name.startswith("ProfilerStep#")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"active": 1}, "SSSS"),
        ({"wait": 1, "warmup": 1, "active": 2}, ".wrS.wrS.w"),
        ({"skip_first": 2, "warmup": 1, "active": 2, "repeat": 2}, "..wrSwrS..."),
        ({"skip_first": 1, "wait": 2, "active": 1, "skip_first_wait": 1}, ".S..S..S"),
    ],
)
def test_a_schedule_gives_the_action_of_each_step(options, expected):
    schedule = marey.schedule(**options)
    assert "".join(LETTERS[schedule(step).name] for step in range(len(expected))) == expected


@pytest.mark.parametrize(
    ("schedule", "cycles"),
    [
        (marey.schedule(skip_first=1, wait=1, warmup=1, active=2, repeat=2), [[3, 4], [7, 8]]),
        (marey.schedule(active=4, repeat=2), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (lambda step: step in (0, 4, 5), [[0], [4, 5]]),
        (lambda step: False, []),
    ],
)
def test_only_active_steps_are_recorded_and_each_cycle_is_handed_over(schedule, cycles):
    handed = []
    with scheduled(schedule, lambda capture: handed.append(capture.trace())) as capture:
        loop(10)
    assert [numbers(trace) for trace in handed] == cycles
    assert [step_ranges(trace) for trace in handed] == cycles
    assert [health_counts(trace) for trace in handed] == [{}] * len(cycles)
    trace, steps = capture.trace(), [step for cycle in cycles for step in cycle]
    assert numbers(trace) == step_ranges(trace) == steps
    assert [row["step"] for row in rows(trace, "work")] == steps
    assert health_counts(trace) == {}


@pytest.mark.torch
def test_a_schedule_of_torch_works_too():
    import torch

    with scheduled(torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)) as capture:
        loop(6)
    assert numbers(capture.trace()) == [2, 3]


@pytest.mark.parametrize("schedule", [None, marey.schedule(active=9)])
@pytest.mark.parametrize("end", [marey.Capture.stop, lambda _: marey.captures.pop()])
def test_the_stop_hands_over_what_is_left_once(schedule, end):
    handed = []
    with scheduled(schedule, lambda capture: handed.append(numbers(capture.trace()))) as capture:
        loop(2)
        end(capture)
    assert handed == [[0, 1]]


def test_the_handler_is_in_no_step_and_may_stop_the_capture():
    handed = []

    def handler(capture):
        marey.mark("handler")
        handed.append(numbers(capture.trace()))
        if len(handed) == 2:
            capture.stop()

    with scheduled(marey.schedule(active=1), handler) as capture:
        loop(4)
    assert handed == [[0], [1]]
    assert not rows(capture.trace(), "handler")
    assert step_ranges(capture.trace()) == [0, 1]


def test_hooks_are_in_place_only_for_warm_up_and_active_steps():
    before, hooked = len(gc.callbacks), []
    with scheduled(marey.schedule(wait=1, warmup=1, active=1, repeat=1), sources=["gc"]):
        for _ in range(5):
            hooked.append(len(gc.callbacks) - before)
            marey.step()
    assert hooked == [0, 1, 1, 0, 0]


def test_a_span_that_outlasts_its_cycle_gets_its_end():
    with scheduled(lambda step: step == 1) as capture, marey.span("too early"):
        marey.step()
        with marey.span("long"):
            marey.step()
    assert only(capture.trace(), "long")["finished"]
    assert not rows(capture.trace(), "too early")


def test_calls_that_span_idle_steps_do_not_stay_open():
    def one_step():
        marey.step()

    schedule = marey.schedule(wait=2, active=1)
    with scheduled(schedule, python="calls", sources=["python"]) as capture:
        for _ in range(9):
            one_step()
    calls = [row for row in rows(capture.trace()) if row["name"].endswith("one_step")]
    assert [(row["step"], row["finished"], row["parent_id"]) for row in calls] == [
        (step, True, None) for step in (2, 5, 8)
    ]


def test_a_pause_and_a_schedule_do_not_undo_each_other():
    with scheduled(lambda step: step >= 1) as capture:
        capture.resume()
        marey.mark("idle")
        capture.pause()
        marey.step()
        marey.mark("paused")
        capture.resume()
        loop(1)
    assert numbers(capture.trace()) == [0]
    assert not {"idle", "paused"} & set(capture.trace().events["name"])


def test_each_capture_counts_the_steps_of_its_own_window_and_scope():
    third = marey.schedule(wait=2, active=1, repeat=1)
    with scheduled(third, path="early.marey") as early:
        marey.step()
        with (
            scheduled(third, path="late.marey") as late,
            scheduled(third, path="local.marey", scope="thread") as local,
        ):
            on_thread(marey.step)
            loop(4)
    assert [numbers(each.trace()) for each in (early, late, local)] == [[0], [1], [2]]


def test_steps_from_many_threads_are_each_counted_once():
    handed = []
    with scheduled(marey.schedule(wait=1, active=1), handed.append) as capture:
        threads = [threading.Thread(target=loop, args=[50]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (len(handed), step_ranges(capture.trace())) == (100, list(range(1, 200, 2)))


def fail_at_step_two(step):
    return 1 / (2 - step) > 0


@pytest.mark.parametrize(
    ("schedule", "handler", "expected"),
    [
        (None, None, [0, 1, 2]),
        (marey.schedule(active=9), None, [0, 1, 2]),
        (None, lambda _: 1 / 0, [0, 1, 2]),
        (marey.schedule(active=2), lambda _: 1 / 0, [0, 1]),
        (fail_at_step_two, None, [0, 1]),
    ],
    ids=["block", "scheduled block", "handler at the stop", "handler at a step", "schedule"],
)
def test_an_exception_reaches_the_caller_and_leaves_a_whole_recording(schedule, handler, expected):
    hooks = list(gc.callbacks)
    with pytest.raises(ZeroDivisionError), scheduled(schedule, handler, sources=["gc"]) as capture:
        loop(3)
        if handler is None and schedule is not fail_at_step_two:
            raise ZeroDivisionError
    assert (capture.active, gc.callbacks) == (False, hooks)
    assert (numbers(capture.trace()), health_counts(capture.trace())) == (expected, {})


def test_a_failing_handler_stops_its_own_capture_only():
    failing = scheduled(marey.schedule(active=1), lambda _: 1 / 0, "failing.marey").start()
    with scheduled(lambda step: step == 1) as capture:
        with pytest.raises(ZeroDivisionError):
            marey.step()
        assert not failing.active
        loop(2)
    assert numbers(capture.trace()) == [0]


@pytest.mark.parametrize(
    ("name", "value"),
    [("active", 0), ("wait", -1), ("warmup", 1.5), ("repeat", "2"), ("skip_first", None)],
)
def test_a_bad_count_is_named_with_the_allowed_values(name, value):
    with pytest.raises(ValueError, match=f"{name} cannot be {value!r}.* whole number from"):
        marey.schedule(**{"active": 1, name: value})


@pytest.mark.parametrize("name", ["schedule", "on_trace_ready"])
def test_what_cannot_be_called_is_refused(name):
    with pytest.raises(TypeError, match=f"{name} cannot be 3"):
        marey.profile(**{name: 3})


@pytest.mark.parametrize("answer", [None, "RECORD", ProfilerAction.DEVICE_STOPPED])
def test_a_bad_action_is_refused_before_anything_is_written(answer):
    capture = scheduled(lambda step: answer)
    with pytest.raises(ValueError, match=r"schedule returned .* step 0.*NONE, WARMUP, RECORD"):
        capture.start()
    assert not capture.path.exists()


def test_a_forked_child_neither_runs_the_handler_nor_moves_the_schedule():
    trace = record_itself("""
        import os, marey

        def handler(capture, parent=os.getpid()):
            assert os.getpid() == parent

        with marey.profile("out.marey", schedule=lambda n: n == 1, on_trace_ready=handler):
            for step in range(3):
                if os.fork() == 0:
                    marey.mark(f"child {step}")
                    marey.step()
                    os._exit(0)
                assert os.wait()[1] == 0
                marey.step()
    """)
    assert [name for name in trace.events["name"] if name.startswith("child")] == ["child 1"]


def test_a_pop_that_interrupts_a_step_at_any_call_leaves_no_hook():
    # A signal handler can run at any call. The tracer stands in for one, at each call in turn.
    run_python("""
        import gc, itertools, sys, marey, marey.captures

        for chosen in itertools.count():
            calls = itertools.count()

            def interrupt(*_):
                if next(calls) == chosen:
                    marey.captures.pop()

            schedule = marey.schedule(wait=1, active=1)
            with marey.profile(f"{chosen}.marey", schedule=schedule) as capture:
                sys.settrace(interrupt)
                marey.step()
                marey.step()
                sys.settrace(None)
                if capture.active:
                    break
            assert gc.callbacks == [], f"after a pop at call {chosen}"
        assert chosen > 0
    """)
