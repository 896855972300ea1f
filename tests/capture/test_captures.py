import contextlib
import gc
import itertools
import multiprocessing.process
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import health_counts, only, rows
from support.processes import record, record_itself
from support.spans import on_thread, record_spans

import marey
from marey import captures

pytestmark = pytest.mark.quick

LIMIT = 16
POPPED = {"stopped_by_someone_else": 1}


@pytest.fixture(autouse=True)
def no_capture_left():
    yield
    assert list(iter(captures.pop, None)) == []


def quiet(path, scope="process", **options):
    return marey.profile(f"{path}.marey", scope=scope, python="off", sources=[], **options)


def work(name):
    with marey.span(name):
        pass


def names(capture):
    return capture.trace().events["name"].to_list()


def at_once(count, function):
    barrier = threading.Barrier(count)

    def call(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


def hooks():
    tools = range(6) if sys.version_info >= (3, 12) else ()
    return (
        [sys.monitoring.get_tool(tool) for tool in tools],
        sys.getprofile(),
        list(gc.callbacks),
        list(sys.meta_path),
        # With other tests' threads about, a stop leaves its variables empty.
        {name: value for name, value in os.environ.items() if value},
        (os._exit, os.execv, os.execve),
        dict(vars(threading.Thread)),
        multiprocessing.process.BaseProcess.start,
    )


def test_the_process_capture_is_found_first_and_the_newest_of_a_scope():
    old, new = captures.push(quiet("old")), captures.push(quiet("new"))
    local = captures.push(quiet("local", "thread"))
    assert [captures.get(scope) for scope in (None, "process", "thread")] == [new, new, local]
    assert list(iter(captures.pop, None)) == [new, old, local]
    assert captures.get() is None
    assert not any(each.active for each in (old, new, local))


def test_popping_one_scope_spares_the_other():
    with quiet("process") as process:
        assert captures.pop("thread") is None
        local = captures.push(quiet("local", "thread"))
        assert captures.pop("thread") is local
        assert process.active


def test_another_thread_cannot_find_a_thread_capture():
    with quiet("local", "thread") as local:
        assert at_once(1, lambda _: (captures.get(), captures.pop("thread"))) == [(None, None)]
        assert local.active


def test_a_new_thread_does_not_inherit_the_capture_of_one_that_ended():
    [orphan] = at_once(1, lambda _: quiet("orphan", "thread").start())
    found = at_once(1, lambda _: (work("stranger"), captures.get())[1])
    orphan.stop()
    assert (found, names(orphan)) == ([None], [])


def test_a_popped_capture_is_whole_and_its_owner_carries_on():
    with quiet("out") as capture:
        work("before")
        assert at_once(1, lambda _: captures.pop()) == [capture]
        assert health_counts(capture.trace()) == POPPED
        work("after")
        capture.pause()
        capture.resume()
    capture.stop()
    assert names(capture) == ["before"]
    assert health_counts(capture.trace()) == POPPED


@pytest.mark.parametrize("live", [1, 5])
def test_each_capture_goes_to_exactly_one_of_many_popping_threads(live):
    for attempt in range(10):
        pushed = [captures.push(quiet(f"{attempt}-{index}")) for index in range(live)]
        popped = [each for each in at_once(8, lambda _: captures.pop()) if each is not None]
        assert sorted(popped, key=id) == sorted(pushed, key=id)


def test_a_stop_that_races_a_pop_returns_only_once_the_recording_is_whole():
    for attempt in range(10):
        handed = []
        capture = quiet(attempt, on_trace_ready=handed.append).start()

        def race(index, capture=capture):
            return captures.pop() if index else (capture.stop(), health_counts(capture.trace()))

        (_, health), popped = at_once(2, race)
        assert health == (POPPED if popped else {})
        assert handed == [capture]


def test_pop_turns_a_failing_handler_into_a_warning():
    capture = quiet("out", on_trace_ready=lambda _: 1 / 0).start()
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert captures.pop() is capture


def test_a_bad_scope_names_the_allowed_ones_and_pop_still_does_not_raise():
    message = "scope cannot be 'global'.*process, thread"
    with pytest.raises(ValueError, match=message):
        marey.profile(scope="global")
    with pytest.raises(ValueError, match=message):
        captures.get("global")
    with quiet("out") as capture, pytest.warns(RuntimeWarning, match=message):
        assert captures.pop("global") is None
        assert capture.active


def test_a_capture_starts_only_once():
    with quiet("out") as capture:
        with pytest.raises(RuntimeError, match="already been started"):
            captures.push(capture)
        work("kept")
    with pytest.raises(RuntimeError, match="already been started"):
        capture.start()
    assert names(capture) == ["kept"]
    with pytest.raises(TypeError, match=r"marey\.profile"):
        captures.push("out.marey")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_captures_stopped_in_any_order_hold_their_own_window(order):
    live, expected = {}, [[], [], []]
    started = [quiet(index) for index in range(3)]
    for tick, index in enumerate([0, 1, 2, *order]):
        if index in live:
            live.pop(index).stop()
        else:
            live[index] = started[index].start()
        work(str(tick))
        for each in live:
            expected[each].append(str(tick))
    assert [names(each) for each in started] == expected
    assert [health_counts(each.trace()) for each in started] == [{}] * 3


def test_a_span_belongs_only_to_the_captures_that_it_began_under():
    with quiet("outer") as outer:
        with quiet("first") as first:
            span = marey.span("long").start()
        with quiet("second") as second:
            span.end()
    assert only(outer.trace(), "long")["finished"]
    assert not only(first.trace(), "long")["finished"]
    assert (names(second), health_counts(second.trace())) == ([], {})


def test_thread_captures_beside_a_process_one_get_only_their_thread():
    barrier = threading.Barrier(4)

    def profile_thread(index):
        with marey.profile(f"{index}.marey", scope="thread", python="calls") as capture:
            barrier.wait()
            work(f"span {index}")
            gc.collect(0)
            barrier.wait()
        return threading.get_native_id(), capture

    with quiet("process") as process:
        results = at_once(4, profile_thread)
    assert sorted(names(process)) == [f"span {index}" for index in range(4)]
    for index, (tid, capture) in enumerate(results):
        trace = capture.trace()
        assert set(trace.events["tid"]) == {tid}
        assert only(trace, category="user_annotation")["name"] == f"span {index}"


def test_options_and_metadata_do_not_leak_between_captures():
    with (
        record_spans("spans.marey") as spans,
        record_spans("gc.marey", "gc") as collections,
        marey.profile("calls.marey", python="calls", sources=["python"]) as calls,
    ):
        calls.add_metadata("mine", 1)
        work("span")
        gc.collect(0)
    found = [set(each.trace().events["category"]) for each in (spans, collections, calls)]
    assert found == [
        {"user_annotation"},
        {"user_annotation", "gc"},
        {"user_annotation", "python_function"},
    ]
    assert ["mine" in each.trace().metadata for each in (spans, calls)] == [False, True]


@pytest.mark.parametrize("first_to_stop", [0, 1])
def test_hooks_stay_for_the_last_capture_and_then_go(first_to_stop):
    before = hooks()
    pair = [marey.profile(f"{index}.marey", python="calls").start() for index in range(2)]
    pair.pop(first_to_stop).stop()
    on_thread(work, "span")
    gc.collect(0)
    pair[0].stop()
    assert hooks() == before
    trace = pair[0].trace()
    assert rows(trace, category="gc")
    assert any(row["name"].endswith("work") for row in rows(trace, category="python_function"))


def test_the_capture_beyond_the_limit_is_refused_and_can_start_later():
    extra = quiet("extra")
    with contextlib.ExitStack() as stack:
        live = [stack.enter_context(quiet(index)) for index in range(LIMIT)]
        with pytest.raises(RuntimeError, match=f"{LIMIT} captures"):
            extra.start()
        assert not Path("extra.marey").exists()
        work("first")
        live[3].stop()
        with extra:
            work("second")
    assert (names(live.pop(3)), names(extra)) == (["first"], ["second"])
    assert [names(each) for each in live] == [["first", "second"]] * (LIMIT - 1)


def test_the_limit_holds_when_many_threads_start_at_once():
    def start(index):
        with contextlib.suppress(RuntimeError):
            return quiet(index).start()

    started = [each for each in at_once(LIMIT + 8, start) if each is not None]
    assert len(list(iter(captures.pop, None))) == len(started) == LIMIT
    assert sorted(Path.cwd().glob("*.marey")) == sorted(each.path for each in started)


def test_a_program_neither_finds_nor_disturbs_the_capture_of_marey_run():
    outer = record("""
        import marey
        assert marey.captures.get() is None and marey.captures.pop() is None
        marey.mark("before")
        inner = marey.captures.push(marey.profile("inner.marey", python="calls"))
        (lambda: marey.mark("inside"))()
        assert marey.captures.pop() is inner and marey.captures.pop() is None
        marey.mark("after")
    """)
    inner = marey.load("inner.marey")
    marks = {"before", "inside", "after"}
    assert marks <= set(outer.events["name"])
    assert marks & set(inner.events["name"]) == {"inside"}
    assert rows(inner, category="python_function")
    assert not rows(outer, category="python_function")
    assert health_counts(outer) == {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_joins_process_captures_only_and_cannot_pop_them(method):
    source = """
        import multiprocessing, sys, marey

        def child():
            assert marey.captures.get() is None and marey.captures.pop() is None
            marey.mark("child")

        if __name__ == "__main__":
            with marey.profile("out.marey"), marey.profile("second.marey"):
                with marey.profile("local.marey", scope="thread"):
                    process = multiprocessing.get_context(sys.argv[1]).Process(target=child)
                    process.start()
                    process.join()
            sys.exit(process.exitcode)
    """
    traces = [record_itself(source, method), marey.load("second.marey"), marey.load("local.marey")]
    assert [len(rows(trace, "child")) for trace in traces] == [1, 1, 0]


def test_captures_that_start_at_once_never_share_a_default_folder():
    barrier = threading.Barrier(8)

    def record(_):
        barrier.wait()
        with marey.profile(scope="thread", sources=[]) as capture:
            marey.mark("mine")
        return capture

    with ThreadPoolExecutor(8) as pool:
        captures = list(pool.map(record, range(40)))
    assert [capture.trace().events.height for capture in captures] == [1] * 40
