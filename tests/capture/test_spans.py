import contextlib
import inspect
import pickle
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from support import health_counts, only, rows
from support.spans import assert_lanes_nest, end_of, on_thread, record_spans

import marey

pytestmark = pytest.mark.quick


def test_nested_spans_have_parents_and_self_times():
    with record_spans() as capture, marey.span("outer"):
        with marey.span("first"), marey.span("leaf"):
            pass
        with marey.span("second"):
            pass
    trace = capture.trace()
    outer, first, leaf, second = rows(trace)
    assert [row["name"] for row in rows(trace)] == ["outer", "first", "leaf", "second"]
    assert outer["parent_id"] is None
    assert first["parent_id"] == second["parent_id"] == outer["id"]
    assert leaf["parent_id"] == first["id"]
    assert outer["self_ns"] == outer["duration_ns"] - first["duration_ns"] - second["duration_ns"]
    assert leaf["self_ns"] == leaf["duration_ns"]
    assert (outer["category"], outer["lane"], outer["step"]) == ("user_annotation", 0, None)
    assert outer["tid"] == threading.get_native_id()
    assert trace.health == []


def test_a_span_lasts_as_long_as_its_block():
    with record_spans() as capture:
        before = time.monotonic_ns()
        with marey.span("nap"):
            time.sleep(0.02)
        elapsed = time.monotonic_ns() - before
    assert 0.99 * 20e6 <= only(capture.trace())["duration_ns"] <= 1.01 * elapsed


def test_an_exception_ends_the_span_and_passes_through():
    with record_spans() as capture, pytest.raises(KeyError), marey.span("fails"):
        raise KeyError
    assert only(capture.trace())["finished"]


def test_nothing_from_outside_a_capture_is_recorded():
    early = marey.span("early").start()
    marey.mark("early")
    with record_spans() as capture:
        early.end()
    marey.counter("late", 1)
    assert rows(capture.trace()) == []


def test_marks_and_counters_are_moments_inside_their_span():
    with record_spans() as capture, marey.span("outer"):
        marey.mark("saved", epoch=2)
        marey.counter("queue", 7)
        marey.counter("loss", 0.5)
    outer, *moments = rows(capture.trace())
    assert [(row["name"], row["category"], row["args"]) for row in moments] == [
        ("saved", "cpu_instant_event", {"epoch": 2}),
        ("queue", "counter", {"value": 7}),
        ("loss", "counter", {"value": 0.5}),
    ]
    assert {(row["parent_id"], row["duration_ns"]) for row in moments} == {(outer["id"], 0)}


def test_steps_number_the_events_of_all_threads_and_get_ranges():
    with record_spans() as capture:
        for _ in range(3):
            on_thread(marey.mark, "work")
            marey.step()
    trace = capture.trace()
    first = rows(trace, "work")[0]["step"]  # Steps count from the start of the process.
    assert [row["step"] - first for row in rows(trace, "work")] == [0, 1, 2]
    ranges = rows(trace, lane=-2)
    assert [row["name"] for row in ranges] == [f"ProfilerStep#{first + n}" for n in range(4)]
    assert [end_of(row) for row in ranges[:-1]] == [row["start_ns"] for row in ranges[1:]]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: marey.span(),
        lambda: marey.span(3),
        lambda: marey.span(print),
        lambda: marey.span("a", "b"),
        lambda: marey.span("a").set(3),
        lambda: marey.span("a").end_on(3),
        lambda: marey.span("a")(3),
        lambda: marey.mark(None),
        lambda: marey.counter("a"),
        lambda: marey.counter("a", "seven"),
    ],
)
def test_misuse_fails_the_same_with_and_without_a_capture(misuse):
    with pytest.raises(TypeError) as idle:
        misuse()
    with record_spans(), pytest.raises(TypeError) as recording:
        misuse()
    assert str(idle.value) == str(recording.value)


def test_only_the_first_end_counts():
    with record_spans() as capture:
        marey.span("never started").end()
        with marey.span("twice").start() as span:
            span.end()
            marey.mark("between")
            span.end()
            on_thread(span.end)
    trace = capture.trace()
    twice, between = rows(trace)
    assert end_of(twice) <= between["start_ns"]
    assert (twice["args"], trace.health) == ({}, [])


def test_a_span_ended_by_another_thread_keeps_both_ids():
    with record_spans() as capture, marey.span("outer"):
        span = marey.span("request").start()
        with marey.span("meanwhile"):
            pass
        ender = on_thread(lambda: span.set(status=200).end())
    outer, request, meanwhile = rows(capture.trace())
    assert request["tid"] == threading.get_native_id()
    assert request["args"] == {"status": 200, "end_tid": ender}
    assert request["parent_id"] == meanwhile["parent_id"] == outer["id"]
    assert request["lane"] > 0
    assert end_of(request) >= end_of(meanwhile)


def test_a_span_outlives_the_thread_that_started_it():
    with record_spans() as capture:
        span = marey.span("orphan")
        starter = on_thread(span.start)
        span.end()
    orphan = only(capture.trace())
    assert (orphan["tid"], orphan["finished"]) == (starter, True)
    assert orphan["args"] == {"end_tid": threading.get_native_id()}


@pytest.mark.parametrize(
    "settle",
    [Future.cancel, lambda it: it.set_result(1), lambda it: it.set_exception(KeyError())],
    ids=["cancelled", "result", "exception"],
)
def test_end_on_lasts_past_the_block_until_the_future_is_done(settle):
    future = Future()
    with record_spans() as capture:
        with marey.span("request") as span:
            assert span.end_on(future) is future
        marey.mark("pending")
        settler = on_thread(settle, future)
        marey.mark("done")
    request, pending, done = rows(capture.trace())
    assert pending["start_ns"] <= end_of(request) <= done["start_ns"]
    assert request["args"] == {"end_tid": settler}
    assert pending["parent_id"] is None


def test_end_on_a_done_future_ends_at_once():
    future = Future()
    future.set_result(None)
    with record_spans() as capture:
        marey.span("request").end_on(future)
        marey.mark("after")
    request, after = rows(capture.trace())
    assert end_of(request) <= after["start_ns"]


def test_one_span_object_can_follow_several_futures():
    span, futures = marey.span("request"), [Future(), Future()]
    with record_spans() as capture:
        for future in futures:
            with span:
                span.end_on(future)
        for future in futures:
            future.set_result(None)
            marey.mark("done")
    trace = capture.trace()
    first, second = rows(trace, "request")
    assert end_of(first) <= rows(trace, "done")[0]["start_ns"] <= end_of(second)


def test_spans_of_awaited_futures_are_finished_when_the_capture_stops():
    with ThreadPoolExecutor(4) as pool, record_spans() as capture:
        for future in [marey.span("job").end_on(pool.submit(abs, n)) for n in range(200)]:
            future.result()
    assert len(rows(capture.trace(), "job", finished=True)) == 200


def test_crossing_spans_keep_their_times_on_different_lanes():
    with record_spans() as capture:
        first, second = marey.span("first").start(), marey.span("second").start()
        first.end()
        marey.mark("between")
        second.end()
    first, second, between = rows(capture.trace())
    assert second["start_ns"] <= end_of(first) <= between["start_ns"] <= end_of(second)
    assert first["lane"] != second["lane"]


def test_blocks_of_interleaved_generators_do_not_cross_on_one_lane():
    def produce():
        with marey.span("produce"):
            yield

    with record_spans() as capture:
        generators = [produce() for _ in range(5)]
        for generator in generators * 2:
            with marey.span("consume"):
                next(generator, None)
    trace = capture.trace()
    assert len(rows(trace, finished=True)) == 15
    assert_lanes_nest(trace)


def test_one_object_entered_by_many_threads_gives_each_its_own_event():
    shared, barrier = marey.span("shared"), threading.Barrier(8)

    def work(_):
        with shared:
            barrier.wait()
            shared.set(owner=threading.get_native_id())
            barrier.wait()

    with record_spans() as capture, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    events = rows(capture.trace(), finished=True)
    assert len({row["tid"] for row in events}) == len(events) == 8
    assert all(row["args"] == {"owner": row["tid"]} for row in events)


def test_an_end_never_leaks_into_a_later_capture():
    with record_spans("first.marey") as first:
        straggler = marey.span("straggler").start()
    with record_spans("second.marey") as second, marey.span("unrelated"):
        straggler.set(late=True).end()
        marey.mark("after")
    assert not only(first.trace())["finished"]
    assert health_counts(first.trace()) == {"unfinished_events": 1}
    unrelated, after = rows(second.trace())
    assert (unrelated["args"], after["parent_id"]) == ({}, unrelated["id"])
    assert second.trace().health == []


def test_a_decorated_function_is_safe_under_recursion_and_threads():
    barrier = threading.Barrier(4)

    @marey.span("descend", kind="recursive")
    def descend(depth):
        return barrier.wait() if depth == 0 else descend(depth - 1)

    with record_spans() as capture, ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(descend, [9] * 4)) == [0, 1, 2, 3]
    trace = capture.trace()
    assert trace.events["tid"].n_unique() == 4
    for tid in trace.events["tid"].unique():
        chain = rows(trace, tid=tid, finished=True, args='{"kind":"recursive"}')
        assert len(chain) == 10
        assert [row["parent_id"] for row in chain] == [None, *(row["id"] for row in chain[:-1])]


class Decorated:
    @marey.span("method")
    def method(self, value: int = 1) -> int:
        """Documented."""
        return value

    @marey.span("class")
    @classmethod
    def of_class(cls):
        return cls

    @marey.span("static")
    @staticmethod
    def static():
        return 2

    @marey.span("property")
    @property
    def attribute(self):
        return 3


def test_every_kind_of_method_can_be_decorated():
    it = Decorated()
    with record_spans() as capture:
        assert (it.method(), it.of_class(), it.static(), it.attribute) == (1, Decorated, 2, 3)
    assert capture.trace().events["name"].to_list() == ["method", "class", "static", "property"]
    assert (it.method.__name__, it.method.__doc__) == ("method", "Documented.")
    assert str(inspect.signature(it.method)) == "(value: int = 1) -> int"
    assert pickle.loads(pickle.dumps(Decorated.method)) is Decorated.method


@pytest.mark.parametrize(
    "finish",
    [lambda it: it.send(5), lambda it: it.throw(KeyError()), lambda it: it.close()],
    ids=["exhausted", "thrown into", "closed"],
)
def test_a_decorated_generator_is_covered_from_its_first_item_to_its_end(finish):
    @marey.span("items")
    def items():
        assert (yield 1) == 5

    with record_spans() as capture:
        generator = items()
        marey.mark("created")
        assert next(generator) == 1
        marey.mark("suspended")
        with contextlib.suppress(StopIteration, KeyError):
            finish(generator)
        marey.mark("over")
    created, span, suspended, over = rows(capture.trace())
    assert (created["name"], inspect.isgeneratorfunction(items)) == ("created", True)
    assert suspended["start_ns"] <= end_of(span) <= over["start_ns"]


def test_thousands_of_spans_that_end_in_the_order_they_began_are_all_whole():
    def request(number):
        with marey.span("request", number=number):
            yield

    with marey.profile("out.marey", sources=[]) as capture, marey.span("serve"):
        requests = [request(number) for number in range(3000)]
        for _ in range(2):
            for each in requests:
                next(each, None)

    trace = capture.trace()
    found = rows(trace, "request", finished=True)
    assert [row["args"]["number"] for row in found] == list(range(3000))
    assert {row["parent_id"] for row in found} == {only(trace, "serve")["id"]}
    assert_lanes_nest(trace)


def test_an_end_inside_a_block_does_not_let_its_exit_end_an_outer_run():
    span = marey.span("shared")
    with marey.profile("out.marey", sources=[]) as capture, span:
        with span:
            span.end()
        marey.mark("between")

    trace = capture.trace()
    outer, inner = rows(trace, "shared")
    assert inner["parent_id"] == only(trace, "between")["parent_id"] == outer["id"]


def test_a_span_whose_future_never_finishes_has_no_children():
    futures = [Future(), Future()]
    with marey.profile("out.marey", sources=[]) as capture:
        for future in futures:
            marey.span("pending").end_on(future)
        marey.mark("later")

    trace = capture.trace()
    assert trace.events["parent_id"].to_list() == [None] * 3
    assert len(rows(trace, "pending", finished=False)) == 2
    assert_lanes_nest(trace)
