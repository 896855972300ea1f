"""Writes a trace to the file or folder that the user names."""

from __future__ import annotations

import contextlib
import gzip
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from marey.trace.errors import TraceError
from marey.trace.kineto_json import write_kineto_json
from marey.trace.stream import EventStream, Process


def is_folder(output: str) -> bool:
    return output.endswith(os.sep) or os.path.isdir(output)


def check_output(output: str) -> None:
    if not is_folder(output) and not output.lower().endswith((".json", ".json.gz")):
        raise TraceError(
            f"cannot tell which format {output} should have. End the name in .json or .json.gz, "
            "or in / for a folder with one file for each rank."
        )


def export(
    stream: EventStream, output: str, *, force: bool, processes: Sequence[Process] | None = None
) -> list[Path]:
    """A folder gets one file for each rank, which is how tools for many ranks want them."""
    check_output(output)
    processes = stream.processes if processes is None else processes
    if is_folder(output):
        ranks = sorted({process.rank for process in processes if process.rank is not None})
        plan = {
            Path(output, f"rank-{rank}.json"): [each for each in processes if each.rank == rank]
            for rank in ranks
        }
    else:
        plan = {Path(output): list(processes)}
    for path in plan:
        if os.path.lexists(path) and not force:
            raise FileExistsError(
                f"{path} already exists. Choose another name, or pass --force (force=True)."
            )
    for path, chosen in plan.items():
        with _replacing(path) as file:
            write_kineto_json(stream, chosen, file, trace_name=str(path))
    return list(plan)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` appears only when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".marey-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.suffix.lower() == ".gz":
                # Traces are so repetitive that higher levels take far longer and gain little.
                with gzip.GzipFile(path.stem, "wb", compresslevel=1, fileobj=file) as packed:
                    yield cast(BinaryIO, packed)
            else:
                yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
