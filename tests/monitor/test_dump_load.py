"""A dump is one moment of the recording, however fast the ring turns meanwhile."""

import os

import polars as pl
import pytest
from support import health_counts
from support.processes import OUTPUT, header_of, hear, process_files, started_python, wait_until

import marey
from marey.monitor import dumps

BATCH = 500
HANDED = 20
WRITERS = f"""
    import collections, itertools, sys, threading, marey

    ring, count, depth = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    turns, handed, ready = itertools.count(), collections.deque(), threading.Barrier(count + 1)

    def work():
        for _ in range(depth):
            marey.span("ancient").start()
        ready.wait()
        for batch in itertools.count():
            with marey.span("batch", number=batch):
                handed.append(marey.span("handed").start())
                handed.popleft().end()
                for number in range(batch * {BATCH}, (batch + 1) * {BATCH}):
                    with marey.span(f"item {{number % 7}}", number=number, turn=next(turns)):
                        pass

    sys.setswitchinterval(0.0002)
    with marey.profile({OUTPUT!r}, sources=[], ring=ring) as capture:
        capture.add_metadata("early", 1)
        handed.extend(marey.span("handed").start() for _ in range({HANDED}))
        for _ in range(count):
            threading.Thread(target=work, daemon=True).start()
        ready.wait()
        print()
        input()
"""


def argument(name):
    return pl.col("args").str.extract(rf'"{name}": ?(\d+)').cast(int).alias(name)


def assert_one_moment(trace, threads, depth):
    assert set(health_counts(trace)) == {"dumped", "unfinished_events"}
    assert trace.metadata["early"] == 1
    events = trace.events.with_columns(argument("number"), argument("turn"))
    unfinished = events.filter(finished=False)
    assert unfinished.filter(name="ancient").height == threads * depth
    assert HANDED <= unfinished.filter(name="handed").height <= HANDED + threads

    items = events.filter(pl.col("name").str.starts_with("item"))
    assert (items["name"] == "item " + (items["number"] % 7).cast(str)).all()
    for (tid,), own in items.partition_by("tid", as_dict=True).items():
        assert (own["number"].diff().drop_nulls() == 1).all()
        assert own["finished"][:-1].all()
        batches = events.filter(name="batch", tid=tid)
        assert batches["finished"][:-1].all()
        assert set(own["number"] // BATCH) <= set(batches["number"])

    # No thread was copied later than another. Each may have taken a turn and not yet written it.
    if items["tid"].n_unique() == threads:
        shared_from = items.group_by("tid").agg(pl.col("turn").min())["turn"].max()
        turns = items["turn"].filter(items["turn"] >= shared_from)
        assert turns.max() - shared_from + 1 - turns.len() <= threads
    assert items.height


@pytest.mark.parametrize(
    ("ring", "threads", "depth", "rounds"),
    [("64KB", 1, 1, 30), ("256KB", 4, 1, 30), ("1MB", 3, 200, 15), ("34MB", 4, 1, 1)],
)
def test_dump_after_dump_under_full_load_is_whole(ring, threads, depth, rounds):
    with started_python(WRITERS, ring, threads, depth) as program:
        hear(program)
        [path] = process_files()
        folders = [f"{number}.marey" for number in range(rounds)]
        for folder in folders:
            before = header_of(path).events_overwritten
            wait_until(lambda before=before: header_of(path).events_overwritten > before)
            os.mkdir(folder)
            dumps.copy_into(folder, dumps.file_of(program.pid), "a test asked")

    for folder in folders:
        assert_one_moment(marey.load(folder), threads, depth)
