"""A full file keeps its newest events, and whatever is still open."""

import asyncio
import threading

import pytest
from support import health_counts, only, rows
from support.processes import OUTPUT, assert_newest_of, numbers_in, process_files

import marey

pytestmark = pytest.mark.quick

SIZES = [64 << 10, 1 << 20]
MANY = 100_000


def ring(size):
    return marey.profile(OUTPUT, sources=[], ring=size)


def flood(count=MANY, name="item"):
    for number in range(count):
        with marey.span(name, number=number):
            pass


def on_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()
    return thread.native_id


@pytest.mark.parametrize("size", SIZES)
def test_a_ring_keeps_the_newest_events_within_its_size_and_health_is_silent(size):
    with ring(size) as capture:
        capture.add_metadata("early", 1)
        flood()

    trace = capture.trace()
    assert_newest_of(numbers_in(trace, "item"), MANY)
    assert process_files()[0].stat().st_size <= size
    assert trace.metadata["early"] == 1
    assert trace.health == []


@pytest.mark.parametrize("size", SIZES)
def test_health_counts_exactly_what_max_size_cost(size):
    with marey.profile(OUTPUT, sources=[], max_size=size) as capture, marey.span("around"):
        flood()

    trace = capture.trace()
    numbers = numbers_in(trace, "item")
    assert_newest_of(numbers, MANY)
    assert health_counts(trace) == {"max_size_reached": MANY - len(numbers)}
    assert process_files()[0].stat().st_size <= size


def test_a_file_grows_only_as_needed():
    with marey.profile(OUTPUT, sources=[]) as capture:
        [path] = process_files()
        at_first = path.stat().st_size
        flood()

    assert at_first < path.stat().st_size < 20e6
    assert numbers_in(capture.trace(), "item") == list(range(MANY))


@pytest.mark.parametrize("size", SIZES)
def test_spans_that_stay_open_survive_any_number_of_wraps(size):
    with ring(size) as capture:
        with marey.span("long gone"):
            flood()
        marey.span("never ended", why="lost").start()
        with marey.span("outer", early=1) as outer:
            flood()
            with marey.span("inner"):
                flood()
            outer.set(late=2)

    trace = capture.trace()
    outer, inner = only(trace, "outer", finished=True), only(trace, "inner", finished=True)
    assert outer["args"] == {"early": 1, "late": 2}
    assert inner["parent_id"] == outer["id"]
    assert set(trace.events.filter(name="item")["parent_id"]) == {inner["id"]}
    assert only(trace, "never ended", finished=False)["args"] == {"why": "lost"}
    assert rows(trace, "long gone") == []
    assert health_counts(trace) == {"unfinished_events": 1}


@pytest.mark.parametrize("size", SIZES)
def test_a_span_ended_by_another_thread_after_many_wraps_is_whole(size):
    with ring(size) as capture:
        span = marey.span("request").start()
        flood()
        ender = on_thread(span.end)

    request = only(capture.trace(), "request", finished=True)
    assert (request["tid"], request["args"]["end_tid"]) == (threading.get_native_id(), ender)


@pytest.mark.parametrize("size", SIZES)
def test_a_quiet_thread_keeps_its_events_and_its_spans_stay_finished(size):
    handed, turn = [], threading.Barrier(2, timeout=120)

    def quiet():
        handed.append(marey.span("request").start())
        with marey.span("waiting"):
            turn.wait()
            turn.wait()
        marey.mark("awake")

    with ring(size) as capture:
        thread = threading.Thread(target=quiet)
        thread.start()
        turn.wait()
        handed[0].end()
        flood()
        turn.wait()
        thread.join()

    trace = capture.trace()
    for name in ("request", "waiting", "awake"):
        assert only(trace, name, finished=True)["tid"] == thread.native_id
    assert trace.health == []


def test_spans_handed_between_threads_never_look_unfinished():
    def end_all(spans):
        for span in spans:
            span.end()

    with ring("256KB") as capture:
        for _ in range(400):
            on_thread(end_all, [marey.span("request").start() for _ in range(100)])

    trace = capture.trace()
    assert len(rows(trace, "request", finished=True)) >= 100
    assert trace.health == []


def nest(depth=500):
    with marey.span("busy"):
        if depth:
            nest(depth - 1)


def gather():
    async def request():
        with marey.span("busy"):
            await asyncio.sleep(0)

    async def serve():
        await asyncio.gather(*(request() for _ in range(2000)))

    asyncio.run(serve())


@pytest.mark.parametrize("size", ["256KB", "4MB"])
@pytest.mark.parametrize(("work", "rounds"), [(nest, 600), (gather, 30)], ids=["nested", "tasks"])
def test_a_ring_outlasts_many_events_that_are_open_at_once(size, work, rounds):
    with ring(size) as capture:
        for _ in range(rounds):
            work()
        marey.mark("last")

    trace = capture.trace()
    assert trace.health == []
    assert len(rows(trace, "busy", finished=True)) > 500
    assert only(trace, "last")


def test_unique_names_do_not_crowd_out_events():
    with ring("256KB") as capture:
        for number in range(MANY):
            marey.mark(f"request {number}")

    trace = capture.trace()
    numbers = [int(name.split()[1]) for name in trace.events["name"]]
    assert_newest_of(numbers, MANY)
    assert len(numbers) > 2000
    assert trace.health == []


def test_thousands_of_short_threads_share_chunks():
    with marey.profile(OUTPUT, sources=[], max_size="8MB") as capture:
        tids = [on_thread(flood, 1) for _ in range(3000)]

    trace = capture.trace()
    assert trace.events["tid"].to_list() == tids
    assert trace.health == []


def test_thousands_of_short_threads_wrap_a_ring_in_order():
    with ring("64KB") as capture:
        for number in range(3000):
            on_thread(lambda number=number: marey.mark("item", number=number))

    trace = capture.trace()
    assert_newest_of(numbers_in(trace, "item"), 3000)
    assert trace.health == []


def test_each_busy_thread_keeps_an_unbroken_run():
    all_done = threading.Barrier(4, timeout=120)

    def work(name):
        flood(name=name)
        all_done.wait()

    with ring("1MB") as capture:
        threads = [threading.Thread(target=work, args=[name]) for name in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    trace = capture.trace()
    for name in "abcd":
        assert_newest_of(numbers_in(trace, name), MANY)
    assert trace.health == []


def test_more_threads_than_chunks_drop_events_and_health_counts_them():
    together = threading.Barrier(41, timeout=120)

    def work():
        marey.mark("item")
        together.wait()
        together.wait()  # Until the stop, or the ring may take this thread's chunk.

    threads = [threading.Thread(target=work) for _ in range(40)]
    with ring("64KB") as capture:
        for thread in threads:
            thread.start()
        together.wait()
    together.wait()
    for thread in threads:
        thread.join()

    trace = capture.trace()
    assert health_counts(trace) == {"events_dropped": 40 - trace.events.height}


def test_spans_that_never_end_cannot_fill_a_ring():
    with ring("256KB") as capture:
        leaked = [marey.span("leaked").start() for _ in range(30_000)]
        flood()

    trace = capture.trace()
    assert_newest_of(numbers_in(trace, "item"), MANY)
    assert 0 < len(rows(trace, "leaked", finished=False)) < len(leaked)


def test_events_keep_their_step_numbers_across_wraps():
    with ring("64KB") as capture:
        for number in range(5000):
            marey.mark("item", number=number)
            marey.step()

    items = rows(capture.trace(), "item")
    assert len({item["step"] - item["args"]["number"] for item in items}) == 1
