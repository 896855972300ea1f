"""Finds the Python stack of every event, without walking up from each one."""

from __future__ import annotations

from collections.abc import Mapping

import polars as pl

from marey.torch_profiler._events import Stack
from marey.torch_profiler._tree import nearest


def find_stacks(
    rows: pl.DataFrame, outer_stacks: Mapping[int, Stack]
) -> tuple[pl.Series, dict[int, Stack]]:
    """A fingerprint for each row, and the stack for each fingerprint.

    `outer_stacks` has, by thread, the frames that lie around everything that was recorded.
    """
    caller = nearest(rows["parent"], rows["category"] == "python_function")
    prints = _fingerprints(rows, caller)

    examples = prints.arg_unique()
    levels, frame = [], caller.gather(examples)
    while frame.is_not_null().any():
        levels.append(rows["name"].gather(frame).to_list())
        frame = caller.gather(frame)
    stacks = {
        fingerprint: (*filter(None, names), *outer_stacks.get(tid, ()))
        for fingerprint, tid, *names in zip(
            prints.gather(examples), rows["tid"].gather(examples), *levels, strict=True
        )
    }

    # The backward pass is blamed on the code that ran its forward operator.
    forward = rows["forward"]
    origin = forward.fill_null(forward.gather(nearest(rows["parent"], forward.is_not_null())))
    return prints.gather(origin).fill_null(prints), stacks


def _fingerprints(rows: pl.DataFrame, caller: pl.Series) -> pl.Series:
    """Every round doubles the number of frames that a fingerprint covers."""

    def combine(first: pl.Series, second: pl.Series) -> pl.Series:
        return pl.DataFrame({"first": first, "second": second}).hash_rows()

    prints, above = combine(rows["name"].gather(caller), rows["tid"]), caller
    while above.is_not_null().any():
        prints = combine(prints, prints.gather(above))
        above = above.gather(above)
    return prints
