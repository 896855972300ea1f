"""A long table of which few rows are ever read. Past a size, it goes on in a temporary file."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from functools import cached_property

import polars as pl

ROWS_IN_MEMORY = 12_000_000


class Shelf:
    def __init__(self) -> None:
        self.height = 0
        self._starts: list[int] = []
        self._batches: list[pl.DataFrame | range] = []  # Or its bytes' places in the file.

    @cached_property
    def _file(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile(prefix="marey-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add(self, batch: pl.DataFrame) -> None:
        """Raises OSError."""
        self._starts.append(self.height)
        self.height += batch.height
        if self.height <= ROWS_IN_MEMORY:
            self._batches.append(batch)
            return
        start = self._file.tell()
        self._file.write(batch.write_ipc(None, compression="lz4").getbuffer())
        self._file.flush()
        self._batches.append(range(start, self._file.tell()))

    def _batch(self, number: int) -> pl.DataFrame:
        held = self._batches[number]
        if isinstance(held, range):
            return pl.read_ipc(os.pread(self._file.fileno(), len(held), held.start))
        return held

    def rows(self, numbers: pl.Series) -> pl.DataFrame:
        batch = pl.Series(self._starts, dtype=pl.Int64).search_sorted(numbers, "right") - 1
        wanted = pl.DataFrame({"number": numbers, "batch": batch}).with_row_index("place")
        found = [
            self._batch(number)[own["number"] - self._starts[number]].with_columns(own["place"])
            for own in wanted.partition_by("batch")
            for number in own["batch"].head(1)
        ]
        return pl.concat(found).sort("place").drop("place") if found else self._batch(0).clear()
