"""What tracing adds to each Python call."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from viztracer import VizTracer

from benchmarks.harness import Row, added_by, interleave, ratio_row, recording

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
    contenders = {"marey": functools.partial(recording, python="calls"), "peer": _viztracer}
    added = interleave(
        {name: added_by(each, work, _CALLS) for name, each in contenders.items()}, 41
    )
    ours, peers = added["marey"], added["peer"]
    title = f"Added to a Python call, {sys.version_info.major}.{sys.version_info.minor}"
    return [ratio_row(title, ours, "VizTracer", peers, 2 if sys.version_info >= (3, 12) else 1.25)]
