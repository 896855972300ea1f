import asyncio
import contextlib
import inspect

import pytest
from support import only, rows
from support.spans import assert_lanes_nest, end_of, record_spans

import marey

pytestmark = pytest.mark.quick


def record_loop(main, *sources):
    with record_spans("out.marey", *sources) as capture:
        asyncio.run(main())
    trace = capture.trace()
    assert trace.health == []
    assert_lanes_nest(trace)
    return trace


def test_interleaved_tasks_get_their_own_durations_parents_and_lanes():
    async def work(name, release):
        with marey.span(name):
            await asyncio.sleep(0)
            with marey.span(f"{name} inner"):
                await release.wait()
                marey.mark(f"{name} mark")

    async def main():
        releases = {name: asyncio.Event() for name in "ab"}
        with marey.span("main"):
            tasks = [asyncio.create_task(work(*item)) for item in releases.items()]
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            for task, release in zip(tasks, releases.values(), strict=True):
                release.set()
                await task

    trace = record_loop(main)
    root, a, b = (only(trace, name) for name in ("main", "a", "b"))
    assert b["start_ns"] < end_of(a) <= only(trace, "b mark")["start_ns"] <= end_of(b)
    assert len({root["lane"], a["lane"], b["lane"]}) == 3
    for outer in (a, b):
        inner, mark = only(trace, f"{outer['name']} inner"), only(trace, f"{outer['name']} mark")
        assert (outer["parent_id"], inner["parent_id"]) == (root["id"], outer["id"])
        assert mark["parent_id"] == inner["id"]
        assert outer["lane"] == inner["lane"] == mark["lane"]
        assert outer["self_ns"] == outer["duration_ns"] - inner["duration_ns"]


def test_a_task_is_a_child_of_the_span_that_was_open_at_its_creation():
    async def work():
        with marey.span("work"):
            pass

    async def main():
        with marey.span("creator"):
            task = asyncio.create_task(work())
        with marey.span("waiter"):
            await task

    trace = record_loop(main)
    assert only(trace, "work")["parent_id"] == only(trace, "creator")["id"]


def test_a_span_begun_with_start_is_passed_over_as_the_parent_of_a_task():
    async def work():
        marey.mark("work")

    async def main():
        with marey.span("block"):
            span = marey.span("started").start()
            await asyncio.create_task(work())
            span.end()

    trace = record_loop(main)
    assert only(trace, "work")["parent_id"] == only(trace, "block")["id"]


def test_the_span_around_the_loop_is_the_parent_of_its_tasks():
    with record_spans() as capture, marey.span("loop"):
        asyncio.run(marey.span("main")(asyncio.sleep)(0))
    loop, main = rows(capture.trace())
    assert main["parent_id"] == loop["id"]


def test_a_decorated_coroutine_is_covered_until_it_returns_or_is_cancelled():
    @marey.span("wait")
    async def wait(event):
        return await event.wait()

    async def main():
        event = asyncio.Event()
        kept, cancelled = (asyncio.create_task(wait(event)) for _ in range(2))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        marey.mark("between")
        event.set()
        assert await kept is True

    kept, cancelled, between = rows(record_loop(main))
    assert inspect.iscoroutinefunction(wait)
    assert end_of(cancelled) <= between["start_ns"] <= end_of(kept)


def test_a_decorated_async_generator_passes_on_values_errors_and_closing():
    seen = []

    @marey.span("stream")
    async def stream():
        try:
            seen.append((yield 1))
            with contextlib.suppress(KeyError):
                yield 2
            yield 3
        finally:
            await asyncio.sleep(0)
            marey.mark("cleaned")

    async def main():
        generator = stream()
        seen.append(await anext(generator))
        seen.append(await generator.asend("sent"))
        seen.append(await generator.athrow(KeyError()))
        await generator.aclose()
        seen.append([item async for item in stream()])

    closed, cleaned, exhausted, _ = rows(record_loop(main))
    assert inspect.isasyncgenfunction(stream)
    assert seen == [1, "sent", 2, 3, None, [1, 2, 3]]
    assert cleaned["start_ns"] <= end_of(closed) <= exhausted["start_ns"]


def test_an_async_generator_left_open_is_closed_quietly_with_the_loop(caplog):
    @marey.span("stream")
    async def stream():
        try:
            yield
        finally:
            await asyncio.sleep(0)

    generators = [stream() for _ in range(10)]

    async def main():
        for generator in generators:
            await anext(generator)

    assert len(rows(record_loop(main), "stream")) == 10
    assert caplog.messages == []


def test_end_on_follows_an_asyncio_future():
    async def main():
        future = marey.span("request").end_on(asyncio.get_running_loop().create_future())
        await asyncio.sleep(0)
        marey.mark("pending")
        future.set_result(None)
        await asyncio.sleep(0)
        marey.mark("done")

    request, pending, done = rows(record_loop(main))
    assert pending["start_ns"] <= end_of(request) <= done["start_ns"]
    assert (request["args"], pending["parent_id"]) == ({}, None)


def test_one_object_entered_by_many_tasks_gives_each_its_own_event():
    shared = marey.span("shared")

    async def work(number):
        with shared:
            marey.mark("inside", number=number)
            for _ in range(number + 1):
                await asyncio.sleep(0)
            shared.set(number=number)

    async def main():
        await asyncio.gather(*map(work, range(5)))

    trace = record_loop(main)
    spans = rows(trace, "shared")
    assert [row["args"]["number"] for row in spans] == list(range(5))
    assert [row["parent_id"] for row in rows(trace, "inside")] == [row["id"] for row in spans]
    assert sorted(spans, key=end_of) == spans


def test_many_short_tasks_reuse_lanes_and_keep_their_parents():
    async def work(number):
        with marey.span("outer", number=number):
            await asyncio.sleep(0)
            with marey.span("inner", number=number):
                await asyncio.sleep(0)

    async def main():
        for first in range(0, 2000, 10):
            await asyncio.gather(*map(work, range(first, first + 10)))

    trace = record_loop(main)
    assert trace.events["lane"].n_unique() < 100
    assert {row["args"]["number"]: row["parent_id"] for row in rows(trace, "inner")} == {
        row["args"]["number"]: row["id"] for row in rows(trace, "outer")
    }


def test_work_sent_to_a_thread_is_recorded_on_that_thread():
    async def main():
        with marey.span("waiter"):
            await asyncio.to_thread(marey.span("blocking")(abs), 1)

    waiter, blocking = rows(record_loop(main))
    assert blocking["tid"] != waiter["tid"]
    assert blocking["parent_id"] in (None, waiter["id"])
    assert blocking["lane"] == 0


@pytest.mark.torch
def test_operators_belong_to_the_span_of_their_task():
    import torch

    async def work(name, operator):
        with marey.span(name):
            for _ in range(3):
                await asyncio.sleep(0)
                operator(tensor)

    async def main():
        await asyncio.gather(work("sin", torch.sin), work("cos", torch.cos))

    tensor = torch.ones(2)
    trace = record_loop(main, "torch")
    for name in ("sin", "cos"):
        span = only(trace, name)
        placements = [(row["parent_id"], row["lane"]) for row in rows(trace, f"aten::{name}")]
        assert placements == [(span["id"], span["lane"])] * 3


@pytest.mark.torch
def test_record_function_ranges_of_interleaved_tasks_keep_their_operators():
    import torch

    async def work(name, operator):
        with torch.profiler.record_function(name):
            await asyncio.sleep(0)
            operator(tensor)

    async def main():
        await asyncio.gather(work("sin", torch.sin), work("cos", torch.cos))

    tensor = torch.ones(2)
    trace = record_loop(main, "torch")
    assert only(trace, "cos")["parent_id"] is None
    for name in ("sin", "cos"):
        assert only(trace, f"aten::{name}")["parent_id"] == only(trace, name)["id"]


def test_a_span_that_outlives_its_task_is_no_parent_to_later_tasks():
    requests = []

    async def accept():
        requests.append(marey.span("request").start())

    async def main():
        with marey.span("main"):
            for _ in range(20):  # Finished tasks leave their addresses to the next.
                await asyncio.create_task(accept())
                await asyncio.sleep(0)
            for request in requests:
                request.end()

    trace = record_loop(main)
    assert [row["parent_id"] for row in rows(trace, "request")] == [only(trace, "main")["id"]] * 20
