"""For tests of what one process records about itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

import marey


def record_spans(path="out.marey", *sources):
    return marey.profile(path, python="off", sources=sources)


def on_thread(function, *arguments):
    """Call it on a new thread, and return that thread's id."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()
        return pool.submit(threading.get_native_id).result()


def end_of(row):
    return row["start_ns"] + row["duration_ns"]


def assert_lanes_nest(trace):
    ordered = trace.events.sort("start_ns", "duration_ns", descending=[False, True])
    for lane in ordered.partition_by("pid", "tid", "lane"):
        open_ends = []
        for name, start, duration in lane.select("name", "start_ns", "duration_ns").iter_rows():
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            assert not open_ends or start + duration <= open_ends[-1], f"{name} crosses another"
            open_ends.append(start + duration)
