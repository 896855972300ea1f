"""The cost of one span, with the empty loop subtracted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast

import marey
from benchmarks.harness import Row, interleave, ratio_row, recording, timed


def _per_span(span: Any, count: int, inside: Any = nullcontext) -> Callable[[], float]:
    def loop() -> None:
        for _ in range(count):
            with span("x"):
                pass

    def empty_loop() -> None:
        for _ in range(count):
            pass

    return lambda: (timed(loop, inside)() - timed(empty_loop)()) / count


@contextmanager
def _two_captures() -> Iterator[None]:
    with recording(), recording():
        yield


def rows() -> list[Row]:
    cost = interleave(
        {
            "on": _per_span(marey.span, 2_000_000, recording),
            "two": _per_span(marey.span, 2_000_000, _two_captures),
            "fast": _per_span(_RecordFunctionFast, 100_000, torch.profiler.profile),
            "slow": _per_span(torch.profiler.record_function, 20_000, torch.profiler.profile),
            "off": _per_span(marey.span, 1_000_000),
            "null": _per_span(nullcontext, 500_000),
        },
        repeats=21,
    )
    return [
        ratio_row("Span, recording", cost["on"], "`_RecordFunctionFast`", cost["fast"], 6),
        ratio_row("Span, recording", cost["on"], "`record_function`", cost["slow"], 60),
        ratio_row("Span, no capture", cost["off"], "`nullcontext`", cost["null"], 4),
        ratio_row(
            "Added to a span by a second capture",
            cost["two"] - cost["on"],
            "the first",
            cost["on"] - cost["off"],
            1,
        ),
    ]
