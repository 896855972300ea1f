"""What tracing adds to each Python call."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from viztracer import VizTracer

from benchmarks.harness import Row, interleave, ratio_row, recording, timed

_CALLS = 635_621  # Of fib(27). They fit VizTracer's default buffer.


def fib(n: int) -> int:
    return n if n < 2 else fib(n - 1) + fib(n - 2)


@contextlib.contextmanager
def _viztracer() -> Iterator[None]:
    tracer = VizTracer(ignore_c_function=True, verbose=0, register_global=False)
    tracer.start()
    yield
    tracer.stop()
    tracer.clear()


def rows() -> list[Row]:
    work = functools.partial(fib, 27)
    time = interleave(
        {
            "plain": timed(work),
            "marey": timed(work, functools.partial(recording, python="calls")),
            "peer": timed(work, _viztracer),
        },
        repeats=15,
    )
    ours, peers = ((time[name] - time["plain"]) / _CALLS for name in ("marey", "peer"))
    title = f"Added to a Python call, {sys.version_info.major}.{sys.version_info.minor}"
    return [ratio_row(title, ours, "VizTracer", peers, 2 if sys.version_info >= (3, 12) else 1.25)]
