"""A name inside itself is marked, and so counts once, in every format."""

import asyncio
import json
import sys

import polars as pl
import pytest
from support import REPOSITORY
from support.analysis import US, Kineto, cli_json
from support.spans import on_thread, record_spans

import marey
from marey.analysis.model.steps import IS_AFTER_LAST_STEP

pytestmark = [pytest.mark.one_python, pytest.mark.quick]


def marks(trace, name):
    table = trace._table
    events = pl.concat((it for p in table.processes for it in table.batches(p)), how="diagonal")
    return events.filter(name=name).sort("start_ns", -pl.col("duration_ns"))["recursive"].to_list()


def as_the_first_release_wrote_it(trace, path):
    trace.export("new.parquet")
    footer = json.loads(pl.read_parquet_metadata("new.parquet")["marey"])
    for process in footer["processes"]:
        for key in ("overwritten_ns", "gaps", "has_unknown_device"):
            del process[key]
    events = pl.read_parquet("new.parquet").with_columns(recursive=False)
    events.write_parquet(path, metadata={"marey": json.dumps(footer)})


def in_each_format(trace):
    trace.export("out.json")
    as_the_first_release_wrote_it(trace, "old.parquet")
    return [trace, *map(marey.load, ("out.json", "new.parquet", "old.parquet"))]


def test_a_span_is_recursive_however_far_up_its_namesake_is():
    def descend(depth):
        with marey.span(f"level {depth}" if 0 < depth < 600 else "r"):
            if depth:
                descend(depth - 1)
            else:
                on_thread(descend_once)

    def descend_once():
        with marey.span("r"):
            pass

    assert sys.getrecursionlimit() > 700
    with record_spans() as capture:
        descend(600)
        descend_once()
    for trace in in_each_format(capture.trace()):
        assert marks(trace, "r") == [False, True, False, False]


def test_tasks_and_spans_that_only_overlap_are_not_recursive():
    async def request(inner):
        with marey.span("request"):
            await asyncio.sleep(0)
            if inner:
                await request(False)

    async def serve():
        await asyncio.gather(request(True), request(False))

    with record_spans() as capture:
        asyncio.run(serve())
        first, second = marey.span("loose").start(), marey.span("loose").start()
        first.end()
        second.end()
        with marey.span("loose"):
            pass
    for trace in in_each_format(capture.trace()):
        assert marks(trace, "request") == [False, False, True]
        assert marks(trace, "loose") == [False, False, False]


def test_categories_stay_apart_and_kernels_that_overlap_all_count():
    trace = Kineto()
    trace.add("user_annotation", "x", 0, 100)
    trace.add("cpu_op", "x", 10, 80)
    trace.add("user_annotation", "x", 20, 10)
    for start, duration in ((0, 50), (10, 20)):
        trace.work("gemm", start + 1, duration)
        trace.add("gpu_user_annotation", "range", start, duration + 2, pid=0, tid=7)
    for each in in_each_format(marey.load(trace.write())):
        assert marks(each, "x") == [False, False, True]
        assert (marks(each, "gemm"), marks(each, "range")) == ([False, False], [False, True])
    top = {it["name"]: it["total_ns"] for it in cli_json("summary", "old.parquet")["top"]}
    assert top["gemm"] == 70 * US


@pytest.mark.parametrize("name", ["format-1.parquet", "format-1.marey"])
def test_the_first_releases_range_after_the_last_step_is_no_step(name):
    ranges = marey.load(REPOSITORY / "tests/compatibility" / name).events.filter(lane=-2)
    assert ranges.select("step", IS_AFTER_LAST_STEP).rows() == [(0, False), (1, False), (2, True)]
